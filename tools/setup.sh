# Sourced by the other scripts. Sets $python to a virtual environment in the checkout that has
# torch $TORCH_VERSION, this package and the extras named in $extras.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
torch_version=${TORCH_VERSION:-2.13.0}
venv=$root/.venv-$torch_version
python=$venv/bin/python
unset PYTHONDONTWRITEBYTECODE  # modules are compiled on first use, not when they are installed

if ! cmp -s "$root/pyproject.toml" "$venv/installed-${extras##*,}"; then
    echo "Installing torch $torch_version and fp8inductor[$extras] into $venv" >&2
    command -v "${CXX:-g++}" >/dev/null || command -v clang++ >/dev/null || {
        echo "torch.compile needs a C++ compiler: install g++ or clang++" >&2
        exit 1
    }
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    "$python" -m pip install --quiet --no-compile "torch==$torch_version" --editable "$root[$extras]"
    for extra in ${extras//,/ }; do cp "$root/pyproject.toml" "$venv/installed-$extra"; done
fi
