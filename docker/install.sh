#!/usr/bin/env bash
# The Dockerfile's one build step: fetch Megatron-LM, patch it with git, and install it.
set -euo pipefail

project=$(cd "$(dirname "$0")/.." && pwd)
megatron=/opt/Megatron-LM
generated=/opt/megatron-ckpt-fix-generated

fail() {
    echo "error: $*" >&2
    exit 1
}

# Takes a folder of patches, and the first digits of those to apply.
apply_series() {
    local patch
    while read -r patch; do
        [[ $patch == ["$2"]* ]] || continue
        git -C "$megatron" -c user.name=megatron-ckpt-fix \
            -c user.email=patches@megatron-ckpt-fix.invalid am --keep-cr "$1/$patch"
    done <"$1/series"
}

torch_version() {
    python3 -c 'import importlib.metadata as m; print(m.version("torch"))'
}

[[ $MEGATRON_COMMIT =~ ^[0-9a-f]{40}$ ]] ||
    fail "MEGATRON_COMMIT must be a full hash of 40 digits, not '$MEGATRON_COMMIT'"
series=${PATCH_SERIES:-$(awk -v c="$MEGATRON_COMMIT" '$1 == c {print $2}' "$project/docker/series-by-commit")}
[[ -z $series || -f $project/patches/$series/series ]] || fail "there is no patches/$series/series"
tiers=$(tr -d '[:space:]' <<<"${TIERS-all}" | tr '[:upper:]' '[:lower:]')
# Each tier's patches have a first digit of their own.
case $tiers in
exact | exact,guard) digits=1 ;; # The committed guard builds on storage, so it is generated.
exact,storage) digits=12 ;;
exact,storage,guard | all) digits=123 ;;
*) fail "TIERS must be exact, exact,storage, exact,guard or exact,storage,guard, not '$TIERS'" ;;
esac
torch=$(torch_version) || fail "the base image must bring torch"

# NGC's pins also bind pip's isolated builds, whose tools they may rule out. An empty value would
# leave those of a pip.conf in force. torch needs no pin: nothing below asks for it.
export PIP_CONSTRAINT=/dev/null
python3 -m pip install --no-cache-dir "$project"

git init --quiet "$megatron"
# A repository from a build context may belong to another user.
printf '[safe]\n\tdirectory = *\n' >/tmp/gitconfig
GIT_CONFIG_GLOBAL=/tmp/gitconfig git -C "$megatron" fetch --depth 1 "$MEGATRON_REPOSITORY" "$MEGATRON_COMMIT"
rm /tmp/gitconfig
git -C "$megatron" checkout --quiet -b patched "$MEGATRON_COMMIT"

[[ -z $series ]] || apply_series "$project/patches/$series" "$digits"
# Everything, for a commit with no series. Otherwise what a wheel lacks, such as megatron/training.
megatron-ckpt-fix patch "$megatron" --only "$tiers" --output "$generated"
apply_series "$generated" 123
megatron-ckpt-fix patch "$megatron" --only "$tiers" --check

python3 -m pip install --no-cache-dir --no-deps --editable "$megatron"
[[ $(torch_version) == "$torch" ]] || fail "the install replaced the image's torch $torch"
