# Sourced by the other scripts. Sets $python to a virtual environment in the checkout that has
# torch $TORCH_VERSION, this package and the extras named in $extras. With TORCH_VERSION=installed
# it borrows the packages of $PYTHON, torch among them, and changes none of those.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
torch_version=${TORCH_VERSION:-2.13.0}
venv=$root/.venv-$torch_version
base=${PYTHON:-python3}
borrowed=
if [ "$torch_version" = installed ]; then
    borrowed=$("$base" -c 'from importlib.metadata import distribution
print(distribution("torch").locate_file(""))' 2>/dev/null) || {
        echo "TORCH_VERSION=installed, but $base has no torch: set PYTHON to one that has" >&2
        exit 1
    }
    torch_version=$("$base" -c 'from importlib.metadata import version; print(version("torch"))')
    venv=$venv-$(cksum <<<"$borrowed $torch_version" | cut -d' ' -f1)
fi
python=$venv/bin/python
unset PYTHONDONTWRITEBYTECODE  # modules are compiled on first use, not when they are installed

if ! cmp -s "$root/pyproject.toml" "$venv/installed-${extras##*,}"; then
    echo "Setting up torch $torch_version${borrowed:+ from $borrowed} and fp8inductor[$extras] in $venv" >&2
    command -v "${CXX:-g++}" >/dev/null || command -v clang++ >/dev/null || {
        echo "torch.compile needs a C++ compiler: install g++ or clang++" >&2
        exit 1
    }
    [ -x "$venv/bin/pip" ] || "$base" -m venv "$venv"
    if [ -n "$borrowed" ]; then
        own=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
        "$python" -c 'import sys; print(f"import site; site.addsitedir({sys.argv[1]!r})")' \
            "$borrowed" >"$own/borrowed.pth"
    fi
    "$python" -m pip install --quiet --no-compile "torch==$torch_version" --editable "$root[$extras]"
    for extra in ${extras//,/ }; do cp "$root/pyproject.toml" "$venv/installed-$extra"; done
fi
