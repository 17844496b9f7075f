name: Release

# A tag such as fx-meta-propagate-v0.2.0 publishes that one package.
on:
  push:
    tags: ["*-v[0-9]*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  build:
    runs-on: ubuntu-latest
    outputs:
      package: ${{ steps.tag.outputs.package }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "nox[uv]"
      - name: Check the tag against the package's version and changelog
        id: tag
        run: |
          package="${GITHUB_REF_NAME%-v*}"
          version="${GITHUB_REF_NAME##*-v}"
          grep --fixed-strings --line-regexp "version = \"$version\"" "packages/$package/pyproject.toml"
          grep --fixed-strings --line-regexp "## $version" "packages/$package/CHANGELOG.md"
          echo "package=$package" >> "$GITHUB_OUTPUT"
      - run: nox --session build -- "$PACKAGE"
        env:
          PACKAGE: ${{ steps.tag.outputs.package }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/

  publish:
    needs: [ci, build]
    runs-on: ubuntu-latest
    environment: pypi-${{ needs.build.outputs.package }}
    permissions:
      id-token: write # Trusted publishing: no token is stored.
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
