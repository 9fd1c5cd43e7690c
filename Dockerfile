# Targets: `cpu` (the default), `gpu`, and `storage` for docker-compose.yml. All run as user 10001.

FROM node:22-bookworm-slim AS node

FROM chrislusf/seaweedfs:4.18 AS seaweedfs

FROM rust:1.95-bookworm AS build
COPY --from=node /usr/local /opt/node
ENV PATH=/opt/node/bin:$PATH
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target,sharing=locked \
    cargo build --release --locked && cp target/release/luthier /luthier

# No driver brings NVRTC or cuBLASLt. CUDA 13 needs driver 580 or later; build with CUDA=12 for older ones.
FROM python:3.13-slim-bookworm AS cuda
ARG CUDA=13
COPY deploy/cuda-${CUDA}.txt /requirements.txt
RUN pip install --no-cache-dir --no-deps --target /wheels --requirement /requirements.txt \
    && mkdir /cuda \
    && cp /wheels/nvidia/*/lib/libnvrtc*.so* /wheels/nvidia/*/lib/libcublasLt.so* /cuda

FROM debian:bookworm-slim AS base
# Debian withdraws each version that a security update replaces, so a pinned one would stop building.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl openssl tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /data luthier \
    && install -d -o luthier -g luthier /data /secrets
USER 10001:10001
WORKDIR /data

FROM base AS storage
COPY --from=seaweedfs /usr/bin/weed /usr/local/bin/weed
ENTRYPOINT ["weed"]

FROM base AS service
COPY --from=build /luthier /usr/local/bin/luthier
ENV LUTHIER_DATA_DIR=/data/luthier HF_HOME=/data/hub LUTHIER_LISTEN=0.0.0.0:8080
EXPOSE 8080
# As process 1, a worker that is still testing its GPU would not hear SIGTERM, and would go on to take a job.
ENTRYPOINT ["tini", "--", "luthier"]
CMD ["serve"]

FROM service AS gpu
COPY --from=cuda /cuda /opt/cuda/lib
# GKE mounts the driver in /usr/local/nvidia, and leaves it to the image to look there.
ENV LUTHIER_CUDA_LIBRARY_PATH=/opt/cuda/lib \
    LD_LIBRARY_PATH=/opt/cuda/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["worker"]

FROM service AS cpu
