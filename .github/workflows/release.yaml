# A tag such as v0.1.0 publishes an image for amd64 and arm64 under this repository's name, the Helm
# chart, and a draft release with the chart and the same static binaries.
name: release
on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        include:
        - {arch: amd64, runner: ubuntu-24.04}
        - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - name: Build the image
      run: docker build --tag "kube-sluice:$ARCH" .
    - name: Take its binary, and run the demo with it
      run: |
        mkdir dist
        docker cp "$(docker create "kube-sluice:$ARCH"):/usr/local/bin/kube-sluice" .
        test "$(./kube-sluice --version)" = "kube-sluice ${GITHUB_REF_NAME#v}"
        sudo ./kube-sluice demo
        ln -s kube-sluice kubectl-sluice
        tar -czf "dist/kube-sluice-$GITHUB_REF_NAME-linux-$ARCH.tar.gz" \
          kube-sluice kubectl-sluice LICENSE systemd
        docker save --output "dist/image-$ARCH.tar" "kube-sluice:$ARCH"
    - uses: actions/upload-artifact@v6
      with:
        name: ${{ matrix.arch }}
        path: dist

  chart:
    runs-on: ubuntu-24.04
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - name: Package the chart, with this repository's image as its default
      run: scripts/package-chart "ghcr.io/${GITHUB_REPOSITORY,,}" "${GITHUB_REF_NAME#v}" dist
    - uses: actions/upload-artifact@v6
      with:
        name: chart
        path: dist

  audit:
    runs-on: ubuntu-24.04
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: EmbarkStudios/cargo-deny-action@v2

  publish:
    needs: [build, chart, audit]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
    - uses: actions/download-artifact@v7
      with:
        merge-multiple: true
    - name: Push the image
      run: |
        image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        for arch in amd64 arm64; do
          docker load --input "image-$arch.tar"
          docker tag "kube-sluice:$arch" "$image-$arch"
          docker push "$image-$arch"
        done
        docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
    - name: Push the chart
      run: |
        helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        helm push kube-sluice-*.tgz "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
    - name: Draft the release
      run: |
        sha256sum kube-sluice-*.tar.gz kube-sluice-*.tgz >SHA256SUMS
        gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes \
          kube-sluice-*.tar.gz kube-sluice-*.tgz SHA256SUMS
