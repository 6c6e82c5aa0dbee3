"""Exported folders, read by the stock libraries alone."""

import runpy

import numpy as np
import pytest
import torch
import transformers

from tests.zoo import ROOT

REAL = ROOT / "tests" / "real"
SOURCES = ["Translate to German: The ferry leaves at noon.", "Which is heavier, a brick or a feather? Think it over."]
TARGETS = ["Die Fähre legt um zwölf Uhr ab.", "A brick."]


def error(got, wanted):
    return ((got.float() - wanted).norm() / wanted.norm()).nan_to_num(torch.inf).item()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "library"), [("tiny_gemma", "transformers"), ("tiny_vae", "diffusers")])
@torch.no_grad()
def test_the_faults_of_gemma_and_of_the_sdxl_decoder_are_cured(cli, name, library):
    pytest.importorskip(library)
    assert cli("export", REAL / f"{name}.py", "--out", "out", "--steps", 2).exit_code == 0
    file = runpy.run_path(str(REAL / f"{name}.py"))
    torch.manual_seed(0)
    model = file["build_model"]().eval()
    torch.manual_seed(1)
    batch = next(file["batches"]())
    wanted, batch = file["infer"](model, batch), batch.half() if batch.is_floating_point() else batch
    assert error(file["infer"](type(model).from_pretrained("out").half(), batch), wanted) < 0.02
    assert error(file["infer"](model.half(), batch), wanted) > 0.5


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.encoder = model.encoder

    def forward(self, tokens):
        return self.encoder(input_ids=tokens).last_hidden_state


def in_onnx(model, tokens):
    """The encoder's output by ONNX's reference evaluator, which keeps each node's result in the type that it has."""
    import onnx
    from onnx.reference import ReferenceEvaluator

    torch.onnx.export(Encoder(model).eval(), (tokens,), "encoder.onnx", input_names=["tokens"], dynamo=False)
    graph = onnx.load("encoder.onnx")
    with np.errstate(all="ignore"):
        values = ReferenceEvaluator(graph).run(None, {"tokens": tokens.numpy()}, intermediate=True)
    products = [values[node.output[0]].dtype for node in graph.graph.node if node.op_type == "MatMul"]
    assert set(products) == {np.dtype("float16")}
    return torch.from_numpy(values[graph.graph.output[0].name])


@pytest.mark.hub
@pytest.mark.parametrize("size", ["small", pytest.param("base", marks=pytest.mark.long)])
@torch.no_grad()
def test_flan_t5_works_in_fp16_in_transformers_and_in_onnx(cli, size):
    name = f"google/flan-t5-{size}"
    assert cli("export", f"hf:{name}", "--out", "out").exit_code == 0
    original, exported = (transformers.AutoModelForSeq2SeqLM.from_pretrained(one) for one in (name, "out"))
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    batch = tokenizer(SOURCES, text_target=TARGETS, padding=True, return_tensors="pt")
    tokens = batch.input_ids[:1, :10]
    logits, states = original(**batch).logits, Encoder(original)(tokens)
    errors = [error(model.half()(**batch).logits, logits) for model in (exported, original)]
    onnx_errors = [error(in_onnx(model, tokens), states) for model in (exported, original)]
    print(f"Exported and original, in Transformers: {errors}; the encoder in ONNX: {onnx_errors}")
    assert errors[0] < 0.005 < errors[1]
    assert onnx_errors[0] < 0.01
    # On these tokens, the larger model overflows only in its decoder.
    assert onnx_errors[1] > 0.05 or size == "base"
