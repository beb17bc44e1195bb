name: Release

# Pushing a tag creates a draft release. A manual run builds the same files but publishes nothing.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  package:
    strategy:
      matrix:
        architecture: [amd64, arm64]
    runs-on: ubuntu-24.04
    # The release links Debian 12's C libraries statically and ships their source.
    container: rust:1.95.0-bookworm
    timeout-minutes: 120
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the version in Cargo.toml
        if: github.event_name == 'push'
        run: |
          . hack/lib.sh
          [ "$GITHUB_REF_NAME" = "v$(project_version)" ] || die "the tag must be v$(project_version)"
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      # Debian offers source only for the current version of a library, so upgrade first.
      - run: apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq upgrade
      - run: hack/package "$ARCHITECTURE" && mv target/dist* packages
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.architecture }}
          path: packages
          if-no-files-found: error
          retention-days: 1

  # The packages are tested, and the image is built, on a machine of the target architecture.
  image:
    needs: package
    strategy:
      matrix:
        include:
          - { architecture: amd64, runner: ubuntu-24.04 }
          - { architecture: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: packages-${{ matrix.architecture }}
          path: target/dist
      - run: for kind in tarball deb rpm; do hack/try-package "$kind"; done
      - run: hack/image target/dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.architecture }}
          path: target/dist
          if-no-files-found: error
          retention-days: 1

  collect:
    needs: image
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          path: target
      - run: hack/release release target/dist-amd64 target/dist-arm64
        env:
          IMAGE_REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: release
          if-no-files-found: error

  # Only this job has write permission, and it runs none of the project's code.
  publish:
    if: github.event_name == 'push'
    needs: collect
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: release
      - run: sha256sum --check SHA256SUMS
      - name: Make a draft release
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
      - name: Push the installer image
        if: vars.IMAGE_REPOSITORY != ''
        env:
          IMAGE_REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
          REGISTRY_USER: ${{ vars.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          version=${GITHUB_REF_NAME#v}
          image=$IMAGE_REPOSITORY:$version
          docker login "${IMAGE_REPOSITORY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          for archive in wasmlsm-installer-*.tar.gz; do docker load --input "$archive"; done
          for architecture in amd64 arm64; do
            docker tag "wasmlsm-installer:$version-$architecture" "$image-$architecture"
            docker push "$image-$architecture"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
