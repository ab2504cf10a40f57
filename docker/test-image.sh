#!/usr/bin/env bash
# Builds the real Dockerfile without a Docker engine or a registry, and runs the selftest inside.
# Needs root, and Debian's buildah and debootstrap.
# CHECKOUT=DIR takes Megatron-LM from that git repository, at HEAD or at each word of COMMIT.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
    echo "error: $*" >&2
    exit 2
}

for program in buildah debootstrap; do
    command -v $program >/dev/null || fail "apt-get install $program"
done
[[ -n ${CHECKOUT:-} || -z ${COMMIT:-} ]] || fail "COMMIT needs CHECKOUT=DIR"

work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
repository=$work/repository context=$work/context
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
buildah() { command buildah --root "$work/storage" --runroot "$work/run" "$@"; }
pip=(.venv/bin/pip --quiet install --python-version 3.11 --only-binary :all:)

build() {
    buildah build --file "$context/docker/Dockerfile" --tag patched \
        --build-context "megatron-git=$repository" \
        --build-arg BASE_IMAGE=localhost/base --build-arg MEGATRON_REPOSITORY=file:///mnt/megatron-git \
        --build-arg "MEGATRON_COMMIT=$1" --build-arg "PATCH_SERIES=${2:-}" \
        --build-arg "TIERS=${3:-exact,storage,guard}" "$context"
}
selftest_without_plugin() {
    container=$(buildah from patched)
    buildah run --env MEGATRON_CKPT_FIX_DISABLE=all "$container" \
        megatron-ckpt-fix selftest native offload-fully
    buildah rm "$container"
    buildah rmi patched
}
must_fail() {
    if build "${@:2}" >"$work/log" 2>&1; then echo "error: the build passed" >&2; exit 1; fi
    grep -m1 "$1" "$work/log" || { cat "$work/log"; exit 1; }
}
commit() {
    git -C "$repository" add --all
    git -C "$repository" -c user.name=test -c user.email=test@test.invalid commit --quiet -m "$1"
    git -C "$repository" rev-parse HEAD
}

git init --quiet "$repository"
mkdir "$context"
git ls-files -z | xargs -0 cp --parents -t "$context"

commits=()
if [[ -n ${CHECKOUT:-} ]]; then
    # Fetched now, so that a mistake shows at once. Also, a worktree's history lies outside it.
    checkout=$(git -C "$CHECKOUT" rev-parse --absolute-git-dir) || fail "CHECKOUT must be a git repository"
    read -ra names <<<"${COMMIT:-}"
    for name in "${names[@]:-HEAD}"; do
        hash=$(git -C "$CHECKOUT" rev-parse --quiet --verify "$name^{commit}") ||
            fail "$CHECKOUT has no commit $name"
        git -C "$repository" fetch --quiet --depth 1 "$checkout" "$hash:refs/tags/at-$hash"
        commits+=("$hash")
    done
fi

echo "== A base image with torch, in place of NGC's"
debootstrap --variant=minbase --include=ca-certificates,g++,git,python3-dev,python3-pip \
    bookworm "$work/base" >/dev/null
"${pip[@]}" --target "$work/base/usr/local/lib/python3.11/dist-packages" torch==2.13.0 numpy packaging
cp /etc/ssl/certs/ca-certificates.crt "$work/base/etc/ssl/certs/"  # Trust what this machine trusts.
# Too old for this package's build, and for Megatron's.
printf 'setuptools==75.8.2\npackaging==23.2\n' >"$work/base/etc/pip-constraint.txt"
container=$(buildah from scratch)
buildah add --quiet "$container" "$work/base" /
buildah config --env PIP_BREAK_SYSTEM_PACKAGES=1 --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt \
    --env PIP_CONSTRAINT=/etc/pip-constraint.txt --env PATH=/usr/local/bin:/usr/bin:/bin "$container"
buildah commit --quiet --rm "$container" base

if [[ -n ${CHECKOUT:-} ]]; then
    for hash in "${commits[@]}"; do
        echo "== $hash"
        build "$hash"
        selftest_without_plugin
    done
    echo "The selftest passed in the image of each commit: ${commits[*]}"
    exit
fi

echo "== A repository made from the wheels"
for release in 0.15.3 0.16.1; do
    "${pip[@]}" --no-deps --no-compile --target "$work/$release" "megatron-core==$release"
done
# A checkout has megatron/training, which these two wheels lack.
training=$(.venv/bin/python -c 'import sys, tools.releases as r; print(r.unpack_source(sys.executable, "0.17.1"))')
cp -r "$work/0.16.1/megatron" "$repository"
cp -r "$training/megatron/training" "$repository/megatron"
cat >"$repository/pyproject.toml" <<'TOML'
[build-system]
requires = ["setuptools<80", "packaging>=24.2"]
[project]
name = "megatron-core"
version = "0.16.1"
dependencies = ["torch<2"]  # Would replace the image's torch, if pip were allowed to.
[tool.setuptools.packages.find]
include = ["megatron.core*"]
TOML
release=$(commit "As the default commit")
cp "$work"/0.15.3/megatron/core/optimizer/distrib_optimizer.py "$repository/megatron/core/optimizer/"
between=$(commit "As a commit between releases")
sed -i 's/s\["step"\] = step$/s.update(step=step)/' "$repository/megatron/core/optimizer/distrib_optimizer.py"
fork=$(commit "A fork that one fix does not fit")
echo "$release core-0.16.1" >>"$context/docker/series-by-commit"

echo "== The committed series"
build "$release" | tee "$work/log"
grep -q "shared-step-tensor  *in-source" <(sed '/written/q' "$work/log")  # Before any was generated.
selftest_without_plugin
echo "== The first tier alone"
build "$release" "" exact
container=$(buildah from patched)
buildah run "$container" bash -c 'cd megatron/core/ckpt_fix && [[ -d exact && ! -e storage && ! -e guard ]]'
buildah rm "$container"
selftest_without_plugin
echo "== A generated series"
build "$between"
selftest_without_plugin
echo "== Builds that must fail"
must_fail "patch does not apply" "$fork" core-0.16.1
must_fail "shared-step-tensor is unrecognised" "$fork"
echo "3 images ran the selftest, and 2 bad builds were refused."
