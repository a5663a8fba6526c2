#!/usr/bin/env bash
# install.sh FOLDER PYTHON: make FOLDER/bin/python, which is Debian's arm64 Python with arm64 wheels, under qemu-user.
# It needs no root and changes nothing outside FOLDER. PYTHON is one of this machine's, with pip.
set -euo pipefail
command -v qemu-aarch64 >/dev/null || { echo "this needs Debian's qemu-user: apt-get install qemu-user" >&2; exit 1; }
mkdir -p "$1"/{apt/lists/partial,apt/archives/partial,bin,root}
folder=$(cd "$1" && pwd) python=$2

# With an empty list of installed packages, apt fetches everything that these depend on.
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o Dir::State="$folder/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$folder/apt")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends --yes python3 libstdc++6
for package in "$folder"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$folder/root"; done
rm -r "$folder/apt"
[ -e "$folder/root/lib" ] || ln -s usr/lib "$folder/root/lib"

# With this script as its name, Python takes the folder for a venv and starts its subprocesses under qemu too.
echo "home = $folder/root/usr/bin" >"$folder/pyvenv.cfg"
cat >"$folder/bin/python" <<END
#!/bin/sh
exec qemu-aarch64 -L "$folder/root" -0 "\$0" "$folder/root/usr/bin/python3" "\$@"
END
chmod +x "$folder/bin/python"

version=$(readlink "$folder/root/usr/bin/python3")
"$python" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
    "$python" -m pip install --disable-pip-version-check --quiet --upgrade --only-binary :all: \
        --target "$folder/lib/$version/site-packages" --python-version "${version#python}" \
        --platform manylinux2014_aarch64 --platform=manylinux_2_{26,27,28}_aarch64 \
        --requirement /dev/stdin hypothesis pytest
