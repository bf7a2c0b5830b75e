# The sidecar, and the rest of neo-compile. See docs/deploying.md.
#   docker build -t neo-compile --build-arg FRAMEWORKS=pytorch,xgboost .

# A Debian or Ubuntu image with Python 3.11 or later, and its venv module.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# Extras of setup.cfg, with commas between them. ONNX, MXNet and Darknet need none.
ARG FRAMEWORKS=""
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# Targets that share a system and an architecture share the linker's cache.
ARG WARM_TARGETS="LINUX_X86_64 LINUX_ARM64 LINUX_ARM_EABIHF"
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY setup.cfg pyproject.toml README.md ./
COPY compiler compiler
COPY docker docker
RUN python3 -m venv /opt/neo \
    && sh docker/install.sh /opt/neo/bin/pip "$FRAMEWORKS" "$TORCH_INDEX" \
    && ZIG_GLOBAL_CACHE_DIR=/opt/neo/zig-cache /opt/neo/bin/python docker/warm.py "$WARM_TARGETS" \
    && chmod -R a+rX /opt/neo

FROM ${BASE}
# LightGBM and XGBoost need libgomp1. Add qemu-user and libc6-arm64-cross to verify Arm targets under emulation.
ARG SYSTEM_PACKAGES="libgomp1"
# The list is split on purpose, and the base image's release decides the versions.
# hadolint ignore=DL3008,SC2086
RUN apt-get update \
    && apt-get install -y --no-install-recommends $SYSTEM_PACKAGES \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /tmp neo \
    && install -d -o 10001 -g 10001 -m 1777 /compiler /cache \
    && mkdir -p /opt/ml/model /opt/ml/models
COPY --from=build /opt/neo /opt/neo
COPY docker/neo-compile /usr/local/bin/neo-compile
ENV HOME=/tmp NEO_CACHE_DIR=/cache LANG=C.UTF-8
# SageMaker starts the image with `serve`, and reads these to learn what it can do.
LABEL com.amazonaws.sagemaker.capabilities.multi-models=true \
    com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
# The host then lends the container its own NVIDIA driver, which is all that GPU artifacts need.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# SageMaker expects its containers to run as root, so an image for it is built with RUN_AS=0:0.
ARG RUN_AS=10001:10001
USER ${RUN_AS}
WORKDIR /compiler
ENTRYPOINT ["neo-compile"]
CMD ["sidecar"]
