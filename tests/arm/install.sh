#!/bin/sh
# Unpacks Debian's arm64 Python into a folder, with the tests' packages. It changes nothing else.
# Afterwards FOLDER/usr/bin/emulated runs it under qemu-user. Usage: install.sh FOLDER HOST_PYTHON
set -eu
command -v qemu-aarch64 >/dev/null || { echo "This needs Debian's qemu-user." >&2; exit 1; }
mkdir -p "$1/apt/lists/partial" "$1/apt/archives/partial"
root=$(cd "$1" && pwd)
: >"$root/apt/status"
apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
        -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" \
        -o Dir::Cache="$root/apt" -o APT::Sandbox::User="$(id -un)" "$@"
}
apt update
apt install --download-only --no-install-recommends --yes python3 libstdc++6
for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

version=$(readlink "$root/usr/bin/python3")
"$2" -m pip install --quiet --target "$root/usr/lib/python3/dist-packages" --only-binary :all: --no-warn-conflicts \
    --python-version "${version#python}" --platform manylinux_2_28_aarch64 \
    --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
    numpy ml_dtypes llvmlite huggingface_hub typer rich pytest pytest-xdist hypothesis gfloat mpmath

cat >"$root/usr/bin/emulated" <<END
#!/bin/sh
export PYTHONHOME="$root/usr"
exec qemu-aarch64 -cpu max,sve=off,pauth=off -L "$root" -0 "$root/usr/bin/emulated" "$root/usr/bin/python3" "\$@"
END
chmod +x "$root/usr/bin/emulated"
