#!/usr/bin/env bash
# Builds .venv-stack for `make test-stack`, in the order in which a user would: the stack first,
# then this package. Usage: build_stack.sh TORCH TORCH_NPU TRANSFORMERS
#
# There are two environments, as for `make test`. `npu` adds torch_npu, and borrows all else from
# `cpu`, so that torch is on the disk once.
set -euo pipefail
cd "$(dirname "$0")/.."
torch=$1 torch_npu=$2 transformers=$3
stack=.venv-stack

install() {
  # shellcheck disable=SC2086  # PIP_OPTIONS may hold several words.
  "$stack/$1/bin/pip" install ${PIP_OPTIONS:-} "${@:2}"
}
packages_of() {
  "$stack/$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}
releases() {
  "$stack/npu/bin/pip" freeze | grep -iE '^(torch|torch.npu|transformers)=='
}

# A CUDA build of torch takes about 7 GB, so another release replaces the last one.
if [ ! -e "$stack/torch-$torch" ]; then
  rm -rf "$stack"
  "${PYTHON:-python3}" -m venv "$stack/cpu"
  "${PYTHON:-python3}" -m venv "$stack/npu"
  packages_of cpu >"$(packages_of npu)/borrowed.pth"
  install cpu "torch==$torch"
  touch "$stack/torch-$torch"
fi
install cpu "transformers==$transformers"
# Some of these wheels ask for a `+cpu` build of torch, which PyPI does not have.
install npu --no-deps "torch_npu==$torch_npu"
# A CUDA build of torch has brought its own.
"$stack/npu/bin/pip" show --quiet triton 2>/dev/null || install npu triton==3.7.1

before=$(releases)
install cpu --editable '.[dev]'
install npu --editable '.[npu,test]'
if [ "$(releases)" != "$before" ]; then
  printf 'Installing this package replaced\n%s\nwith\n%s\n' "$before" "$(releases)" >&2
  exit 1
fi
echo "$before"
