#!/bin/bash
# Installs the platforms of `make portable-check` into FOLDER: two other versions of torch, and Python for Arm.
#
#     tools/other_platforms.sh FOLDER PYTHON
#
# It takes about 12 GB. For Arm it needs root on Debian 12, where it installs QEMU and adds arm64 to dpkg.
set -euo pipefail
constraints=$(grep -v '^torch=' "$(dirname "$0")/../constraints.txt")
python=$(realpath --no-symlinks "$2")
mkdir -p "$1" && cd "$1"

# Outside a folder called site-packages, packages would count as the code of an experiment.
install() {
    local folder=$1 && shift
    "$python" -m pip install --quiet --target "$folder.partial/site-packages" --constraint <(echo "$constraints") "$@"
    mv "$folder.partial" "$folder"
}

for version in 2.11.0 2.14.1; do
    [ -d "torch-$version" ] || install "torch-$version" "torch==$version"
done

if [ ! -d arm-system ]; then
    dpkg --add-architecture arm64
    apt-get update -qq
    apt-get install -y -qq qemu-user-static
    mkdir -p debs
    (cd debs && apt-get download -qq {python3.11-minimal,libpython3.11-{minimal,stdlib},zlib1g,libbz2-1.0}:arm64 \
        lib{c6,crypt1,expat1,ffi8,gcc-s1,gomp1,lzma5,sqlite3-0,ssl3,stdc++6,uuid1}:arm64)
    for package in debs/*.deb; do dpkg --extract "$package" arm-system; done
fi

if [ ! -d arm-packages ]; then
    for_arm=(--python-version 3.11 --only-binary :all: --platform=manylinux{_2_28,_2_27,2014}_aarch64)
    # Without its dependencies, which pip would choose for this machine. Later versions need CUDA's libraries.
    [ -d arm-torch ] || install arm-torch "${for_arm[@]}" --no-deps torch==2.10.0
    install arm-packages "${for_arm[@]}" charset-normalizer click cloudpickle filelock fsspec h5py jinja2 networkx numpy \
        pandas pillow pydantic rich ruamel.yaml safetensors scikit-learn sympy xxhash
fi
