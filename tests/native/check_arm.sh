#!/usr/bin/env bash
# Cross-compiles the native core for 64-bit Arm, and runs the kernels' tests under qemu-user. For
# Debian, with g++-aarch64-linux-gnu and qemu-user installed. It writes only to build/arm.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$PWD/.venv/bin/python
work=$PWD/build/arm
root=$work/root

if [ ! -d "$root" ]; then
  mkdir -p "$work"/apt/{lists,archives}/partial
  touch "$work/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$work/apt"
    -o Dir::State::status="$work/apt/status" -o Dir::Cache="$work/apt" -o APT::Update::Post-Invoke=)
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
  for package in "$work"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
fi
version=$(readlink "$root/usr/bin/python3" | tr -d a-z)
pip=("$python" -m pip install --quiet --disable-pip-version-check --upgrade --only-binary :all:)
"${pip[@]}" --target "$work/site" --platform manylinux_2_28_aarch64 --python-version "$version" \
  gguf msgspec numpy scipy pytest pytest-xdist 'nanobind>=2.9,<4'

cat >"$work/python" <<END
#!/bin/sh
PYTHONPATH=$work/site exec qemu-aarch64 -cpu max -L $root -0 $work/python $root/usr/bin/python3 "\$@"
END
chmod +x "$work/python"
export PYTHONHOME=$root/usr
cmake -S . -B "$work/native" -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" -DPython_EXECUTABLE="$work/python" \
  -DPython_INCLUDE_DIR="$root/usr/include/python$version" -Dnanobind_DIR="$work/site/nanobind/cmake"
cmake --build "$work/native" --parallel "$(nproc)"
cp -r src/ritorno "$work/site"
cmake --install "$work/native" --prefix "$work/site"
"$work/python" -m pytest --confcutdir tests/devices --numprocesses "$(nproc)" -k neon "$@" tests/devices
