name: Prepare
description: Installs Python, and frees the disk space that two installs of PyTorch need.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      shell: bash
