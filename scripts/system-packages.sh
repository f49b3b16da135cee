#!/bin/sh
# Installs the system libraries that are missing, on Debian and Ubuntu. Elsewhere it names them.
set -eu

version=$(cat "$(dirname "$0")/../.python-version")
python=python$version
found=$("${PYTHON:-$python}" -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null) || found=""
if [ "$found" != "$version" ]; then
    cat >&2 <<EOF
error: sciray needs Python $version, and '${PYTHON:-$python}' ${found:+is Python }${found:-does not run}.
Install Python $version, with 'uv python install $version', 'pyenv install $version' or your package manager.
Then run 'make setup' again, or 'make setup PYTHON=/path/to/$python' if it is not on PATH.
EOF
    exit 1
fi

# libllvm19: the CPU kernels. ffmpeg: ns-render. build-essential: three of Nerfstudio's dependencies build from source.
# The libraries: OpenCV, and Open3D and PyMeshLab, which Nerfstudio's own ns-export subcommands load.
packages="libllvm19 ffmpeg build-essential libgl1 libegl1 libopengl0 libx11-6 libudev1 libusb-1.0-0 libidn2-0 libcom-err2"

if ! command -v apt-get >/dev/null; then
    echo "No apt here. Install LLVM 18 or newer, ffmpeg and a C++ compiler; 'sciray doctor' checks the result."
    exit 0
fi
case $("${PYTHON:-$python}" -c 'import sys; print(sys.base_prefix)') in
/usr) packages="$packages $python-venv $python-dev" ;;
esac
# The viewer's test drives Chromium, which Ubuntu ships as a snap only. Without it that test is skipped.
if grep -qx 'ID=debian' /etc/os-release; then packages="$packages chromium"; fi

missing=""
for package in $packages; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

echo "Installing:$missing"
sudo=""
[ "$(id -u)" = 0 ] || sudo=sudo
$sudo apt-get update -qq
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
