# Sourced by the scripts in ci/ and examples/. It keeps an environment in .venv and extra compilers
# in .toolchains, and changes nothing outside the checkout.
# With TWIN8_PYTHON set, that interpreter is used as it is and nothing is installed.
# TWIN8_TORCH names the version of PyTorch to install where there is none.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHON=${TWIN8_PYTHON:-$ROOT/.venv/bin/python}
export TWIN8_TOOLCHAINS=${TWIN8_TOOLCHAINS:-$ROOT/.toolchains}

# Python compiles the few modules that it imports in far less time than pip would compile them all,
# as long as it may keep them.
[ -n "${TWIN8_PYTHON:-}" ] || unset PYTHONDONTWRITEBYTECODE
pip_install() { "$PYTHON" -m pip install --quiet --no-compile "$@"; }
torch_says() { "$PYTHON" -W ignore -c "import torch; print($1 or '')"; }
has_torch() { "$1" -c 'import importlib.util as u; raise SystemExit(not u.find_spec("torch"))'; }

# Borrows the caller's PyTorch if there is one: only they know which build suits their GPU.
make_venv() {
  [ -x "$PYTHON" ] || python3 -m venv "$ROOT/.venv"
  has_torch "$PYTHON" && return
  if has_torch python3; then
    if ! python3 -W ignore -c 'import torch; raise SystemExit(torch.__version__ < (2, 8))'; then
      echo "twin8 needs PyTorch 2.8 or later. Update the one that python3 has." >&2
      exit 1
    fi
    python3 -c 'import importlib.util as u; print(u.find_spec("torch").origin.rsplit("/", 2)[0])' \
      > "$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/callers-torch.pth"
  elif [ -e /dev/kfd ]; then
    echo "This machine has an AMD GPU. Install a ROCm build of PyTorch, then run this again." >&2
    exit 1
  else
    echo "Installing PyTorch into $ROOT/.venv"
    pip_install "torch==${TWIN8_TORCH:-2.13.0}"
  fi
}

# Installs twin8 with the bindings for this PyTorch's GPU, and any packages given.
install_twin8() {
  [ -n "${TWIN8_PYTHON:-}" ] && return
  make_venv
  local cuda extras=()
  cuda=$(torch_says torch.version.cuda)
  [ -n "$cuda" ] && extras=(--editable "$ROOT[cuda]" "cuda-bindings==${cuda%%.*}.*")
  [ -n "$(torch_says torch.version.hip)" ] && extras=(--editable "$ROOT[rocm]")
  echo "Installing twin8 into $ROOT/.venv"
  pip_install --editable "$ROOT" "${extras[@]}" "$@"
}

# For the quick loops, which do not wait for pip to find that nothing has changed.
install_once() {
  [ -x "$ROOT/.venv/bin/twin8" ] && [ -x "$ROOT/.venv/bin/pytest" ] ||
    install_twin8 --editable "$ROOT[dev]"
}

# Both vendors' compilers, whatever the GPU, and other peers. Tests skip what is missing, and say why.
install_toolchains() {
  [ -n "${TWIN8_PYTHON:-}" ] && return
  if [ -z "$(torch_says torch.version.cuda)" ]; then
    pip_install "cuda-bindings==13.*" cuda-pathfinder nvidia-cuda-nvrtc==13.0.88 ||
      echo "NVRTC could not be installed"
  fi
  pip_install hip-python msgpack || echo "hip-python could not be installed"
  # The second pin keeps it from replacing an older PyTorch.
  pip_install "compressed-tensors>=0.21" "torch==$(torch_says torch.__version__)" ||
    echo "compressed-tensors could not be installed beside this PyTorch"
  local version folder conda
  for version in 6.3.3.540.31 7.2.2.562.43; do
    folder=$TWIN8_TOOLCHAINS/hip-python-${version:0:3}
    [ -d "$folder" ] || pip_install --no-deps --target "$folder" "hip-python==$version" ||
      echo "hip-python $version could not be installed"
  done

  if [ -n "${ROCM_PATH:-}$(torch_says torch.version.hip)" ] || [ -d /opt/rocm ]; then return; fi
  if [ ! -e "$TWIN8_TOOLCHAINS/rocm/lib/libhiprtc.so" ]; then
    conda=$(command -v micromamba mamba conda | head -n 1) || true
    if ! { [ -n "$conda" ] && "$conda" create --quiet --yes --prefix "$TWIN8_TOOLCHAINS/rocm" \
      --channel conda-forge hip-runtime-amd=6.3.3; }; then
      echo "hipRTC could not be installed: it needs ROCm, or micromamba, mamba or conda"
      return
    fi
  fi
  export ROCM_PATH=$TWIN8_TOOLCHAINS/rocm
}
