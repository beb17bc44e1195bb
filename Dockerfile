# Builds the programs, and the image that installs them on a Kubernetes node and runs the agent.
# Both base images must be Debian-based. A node's glibc must be at least as new as the builder's.
ARG BUILDER=rust:1.95.0-bookworm
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS base
COPY hack/lib.sh /tmp/
RUN bash -c '. /tmp/lib.sh && need_packages curl libelf1 libseccomp2' && rm -rf /tmp/lib.sh /var/lib/apt/lists/*
ENTRYPOINT ["/opt/wasmlsm/wasmlsm"]

# A release image contains the tarball's static programs, which hack/image puts in deploy/ of the
# build context. Docker without BuildKit runs every earlier stage, so this stage comes before
# `build` and must work in any context.
FROM base AS release
COPY deploy /opt/wasmlsm

FROM ${BUILDER} AS build
WORKDIR /src
COPY hack/lib.sh hack/
RUN bash -c '. hack/lib.sh && need_build_packages'
COPY . .
RUN bash -c '. hack/lib.sh && build_programs cargo build --locked --release \
    && install -Dt /out "${PROGRAMS[@]/#/target/release/}" deploy/install-node' \
    && hack/notices /out/licences && cp LICENSE docs/licences.md /out

FROM base AS installer
COPY --from=build /out /opt/wasmlsm
