"""What a command does not import, and that the shortcuts which see to it change no result."""

import gc
import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import transformers

import snugfit
from snugfit.core import imports, tuning

EXPORT = Path(__file__).parent / "released" / "format-1" / "export"
UNUSED = {"torch._dynamo", "torch.distributed.tensor", "triton", "accelerate", "torchvision"}
UNUSED |= {"scipy", "sklearn", "pandas", "ray", "datasets", "h5py", "aiohttp", "rich"}
COMMANDS = """
import json, sys
from snugfit.cli.main import main

for sys.argv[1:] in json.loads(sys.argv[1]):
    try:
        main()
    except SystemExit as stop:
        assert stop.code == 0
print(json.dumps(list(sys.modules)))
"""
# Whatever was left out is there for code that does want it.
THE_REST = """
import torch
import torch.utils._content_store  # which the meta kernels import in turn
from transformers import masking_utils

assert torch.bucketize(*[torch.empty(3, device="meta")] * 2).shape == (3,)
with masking_utils.TransformGetItemToIndex():
    pass
assert torch.compiler.disable(masking_utils.and_masks) is not masking_utils.and_masks
assert torch._dynamo is sys.modules["torch._dynamo"]
"""


def run(*commands, then=""):
    """Run commands in one new process. Gives their output, and the modules that they imported."""
    lines = json.dumps([list(map(str, command)) for command in commands])
    output = subprocess.check_output([sys.executable, "-c", COMMANDS + then, lines], text=True)
    *results, modules = map(json.loads, output.splitlines())
    return results, set(modules)


def test_an_export_imports_no_more_than_a_text_needs():
    results, modules = run(["predict", EXPORT, "--input", "fig"])
    assert results == snugfit.load(EXPORT).predict("fig")
    others = {"torch", "transformers", "huggingface_hub", "pyarrow", "fsspec", "filelock", "yaml"}
    assert modules & (UNUSED | others | {"loky"}) == set()


def test_commands_import_no_compiler_and_give_what_the_functions_do(data, tmp_path):
    commands, expected = [], []
    for family in ("modernbert", "xlnet"):
        base, ours, plain = (tmp_path / f"{family}-{name}" for name in ("base", "ours", "plain"))
        tiny.save_pretrained(base, family)
        snugfit.train(data, plain, model=base, max_steps=2, device="cpu")
        expected += snugfit.load(plain, device="cpu").predict("fig")
        flags = "--model", base, "--max-steps=2", "--device=cpu", "--json"
        commands += [["train", data, "--out", ours, *flags]]
        commands += [["predict", ours, "--input=fig", "--device=cpu"]]
    results, modules = run(*commands, then=THE_REST)
    assert results[1::2] == expected
    for plain in tmp_path.glob("*-plain"):
        tiny.assert_same_weights(plain, plain.with_name(plain.name.replace("plain", "ours")))
    # With a new torch, see `_TRIED_WITHOUT_META_KERNELS`.
    assert modules & (UNUSED | {"sympy", "torch._meta_registrations"}) == set()


def test_the_functions_leave_a_process_as_it_was(trained):
    snugfit.load(trained).predict("fig")
    assert imports._Finder not in sys.meta_path
    assert tuning._skip_new_modules not in gc.callbacks
    assert transformers.utils.is_torch_distributed_available()
    assert inspect.isfunction(inspect.getmodule)


@pytest.mark.parametrize("name", sorted(set(imports._EDITS) - {"torch"}))
def test_an_edit_passes_over_a_module_that_lacks_its_names(name):
    module = type(sys)(name)
    imports._EDITS[name](module, lambda: exec("from math import pi", vars(module)))
    added = {key for key in vars(module) if not key.startswith(("__", "is_"))}
    assert added == {"pi"}


def test_a_model_that_needs_the_meta_kernels_is_loaded_again_with_them(trained, monkeypatch):
    expected = snugfit.load(trained).predict("fig")
    stock = transformers.BertModel.post_init

    def post_init(model):
        if imports._left_out:
            raise NotImplementedError("no kernel for Meta")
        stock(model)

    monkeypatch.setattr(transformers.BertModel, "post_init", post_init)
    monkeypatch.setattr(imports, "_left_out", ["torch._meta_registrations"])
    assert snugfit.load(trained).predict("fig") == expected
