# Builds the two programs, and the image that installs them on a Kubernetes node.
# Both bases are of Debian's kind. A node's glibc must be no older than the builder's.
ARG BUILDER=rust:1.95-bookworm
ARG BASE=debian:bookworm-slim

FROM ${BUILDER} AS build
WORKDIR /src
COPY hack/lib.sh hack/
RUN bash -c '. hack/lib.sh && need_build_packages'
COPY . .
RUN cargo build --locked --release && mkdir /out \
    && cp target/release/wasmlsm target/release/containerd-shim-wasmlsm-v1 deploy/install-node /out \
    && hack/notices /out/licences && cp LICENSE docs/licences.md /out

FROM ${BASE} AS installer
COPY hack/lib.sh /tmp/
RUN bash -c '. /tmp/lib.sh && need_packages curl libelf1 libseccomp2' && rm -rf /tmp/lib.sh /var/lib/apt/lists/*
COPY --from=build /out /opt/wasmlsm
ENTRYPOINT ["/opt/wasmlsm/wasmlsm"]
