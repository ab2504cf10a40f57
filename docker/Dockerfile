# Megatron-LM at a pinned commit, with the fixes applied by git. Build from the repository root:
#   docker build -f docker/Dockerfile -t megatron-ckpt-fix .
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:25.11-py3

# Empty, unless `--build-context megatron-git=DIR` puts a local repository in its place.
FROM scratch AS megatron-git
COPY docker/series-by-commit /

FROM ${BASE_IMAGE}
ARG BASE_IMAGE
ARG MEGATRON_REPOSITORY=https://github.com/NVIDIA/Megatron-LM.git
ARG MEGATRON_COMMIT=55ac7082517c3878ae653c07c09c534b8aed49f6
# A folder of patches/. By default, the one that docker/series-by-commit names, if any.
ARG PATCH_SERIES=
# Which of exact, storage and guard to apply, separated by commas.
ARG TIERS=exact,storage,guard

LABEL org.opencontainers.image.title="megatron-ckpt-fix" \
      org.opencontainers.image.description="Megatron-LM, patched to resume checkpoints bit for bit" \
      org.opencontainers.image.base.name="${BASE_IMAGE}" \
      org.opencontainers.image.source="${MEGATRON_REPOSITORY}" \
      org.opencontainers.image.revision="${MEGATRON_COMMIT}"

COPY . /opt/megatron-ckpt-fix
RUN --mount=type=bind,from=megatron-git,target=/mnt/megatron-git \
    bash /opt/megatron-ckpt-fix/docker/install.sh

# Older commits install only megatron.core; this makes megatron.training importable too.
ENV PYTHONPATH=/opt/Megatron-LM${PYTHONPATH:+:${PYTHONPATH}}
WORKDIR /opt/Megatron-LM
