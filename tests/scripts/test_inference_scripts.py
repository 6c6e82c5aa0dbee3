"""A script that only runs its models goes through scan, tune and run, with the code after them."""

import json
import shlex
from pathlib import Path

import pytest

from tests.scripts.test_real_run import LOOP, faults, scan, scan_loop

SAMPLER = """
import contextlib, torch
from torch import nn
torch.manual_seed(0)
class Denoiser(nn.Sequential): pass
class Decoder(nn.Sequential): pass
denoiser = Denoiser(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
decoder = Decoder(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32))
decoder[0].weight.data *= {gain}
dtype, block = torch.{dtype}, {block}
denoiser, decoder = denoiser.to(dtype).eval(), decoder.to(dtype).eval()
with torch.inference_mode(), block:
    x = torch.randn(4, 32).to(dtype) * 8
    for step in range({steps}):
        plain, guided = denoiser(x), denoiser(-x)
        mixed = {mix}
        x = (x - 0.1 * mixed).to(dtype)
    image = decoder(x)
print(image.float().std().item())
"""
HEALTHY = {"gain": 1, "dtype": "half", "block": "contextlib.nullcontext()", "steps": 12, "mix": "2 * guided - plain"}
LOUD = {"gain": 2e4}
KINDS = {
    "a later model": (LOUD, "Decoder.0"),
    "under autocast": (LOUD | {"dtype": "float", "block": "torch.autocast('cuda')"}, "Decoder.0"),
    "guidance": ({"mix": "(plain * 1e3 - guided * 1e3) * 200 / 2e5"}, None),
    "a late step": ({"mix": "plain * (1e6 if step == 9 else 1) / (1e6 if step == 9 else 1)"}, None),
}


def write(**changes):
    Path("generate.py").write_text(SAMPLER.format(**HEALTHY | changes))


def result(cli, *options):
    return float(cli("run", *options, "generate.py").stdout)


@pytest.mark.parametrize("flag", [(), ("--mode", "inference")], ids=["without the flag", "with it"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_is_named_and_its_map_gives_fp32s_result(cli, kind, flag):
    changes, module = KINDS[kind]
    write(**changes | {"dtype": "float", "block": HEALTHY["block"]})
    wanted = result(cli)
    write(**changes)
    assert result(cli) != pytest.approx(wanted, rel=0.5)
    report = scan(cli, "generate.py", "--steps", 4, *flag)
    assert (report["verdict"], report["run"]["mode"], report["findings"][0]["module"]) == (
        "broken",
        "inference",
        module,
    )
    tuned = cli("tune")
    assert "fp16doctor run --map precision_map.json generate.py" in tuned.stdout, tuned.output
    assert result(cli, "--map", "precision_map.json") == pytest.approx(wanted, rel=0.02)


def test_a_healthy_sampler_is_safe_and_says_how_many_calls_were_compared(cli):
    write()
    report = scan(cli, "generate.py")
    assert (report["verdict"], report["output_error"] < 0.02) == ("safe", True)
    assert "9 of 25 calls were compared" in report["run"]["caveats"][0]


def test_the_flag_stops_an_endless_script(cli):
    write(steps=10**9)
    Path("generate.py").write_text(Path("generate.py").read_text().replace("decoder.to(dtype).eval()", "None"))
    report = scan(cli, "generate.py", "--mode", "inference", "--steps", 3)
    assert (report["verdict"], report["run"]["steps"], "stopped" in report["run"]["caveats"][0]) == ("safe", 3, True)


def test_digits_that_are_lost_after_the_model_are_found(cli):
    write(mix="20 * ((plain + 6000) - (guided + 6000))")
    assert faults(scan(cli, "generate.py"))[0] == ("PR002", "mixed = 20 * ((plain + 6000) - (guided + 6000))")


def test_a_model_that_the_script_keeps_in_fp32_is_left_so(cli):
    write(**LOUD)
    source = (
        Path("generate.py")
        .read_text()
        .replace("decoder.to(dtype)", "decoder")
        .replace("decoder(x)", "decoder(x.float())")
    )
    Path("generate.py").write_text(source)
    assert (scan(cli, "generate.py")["verdict"], cli("tune").exit_code) == ("safe", 0)
    assert json.loads(Path("precision_map.json").read_text())["modules"] == {"Decoder": "fp32"}
    Path("empty.json").write_text('{"schema": 2, "mode": "inference"}')
    assert result(cli, "--map", "empty.json") == pytest.approx(result(cli), rel=1e-3)


def test_a_script_in_fp32_is_judged_as_if_halved_and_says_so(cli):
    write(**LOUD, dtype="float")
    report = scan(cli, "generate.py")
    assert (report["verdict"], any("no FP16 of its own" in one for one in report["run"]["caveats"])) == ("broken", True)


CACHED = """
import torch
from torch import nn
class Cache: keys = None
class Attention(nn.Linear):
    def forward(self, x, cache):
        query = super().forward(x)
        cache.keys = query if cache.keys is None else torch.cat([cache.keys, query])
        return (query @ cache.keys.T).softmax(-1) @ cache.keys
model, cache = Attention(16, 16).half(), Cache()
with torch.no_grad():
    for _ in range(4): print(model(torch.randn(1, 16).half(), cache).std().item())
"""
BOTH = """
import torch
from tests import zoo
model, x = zoo.mlp(), torch.randn(8, 32)
with torch.no_grad(): print((model(x) - model.half()(x.half())).abs().max().item())
"""


@pytest.mark.parametrize("source", [CACHED, BOTH], ids=["a cache that starts empty", "a cast between two calls"])
def test_each_call_is_replayed_as_things_stood_when_it_was_made(cli, source):
    Path("generate.py").write_text(source)
    report = scan(cli, "generate.py")
    assert (report["verdict"], report["output_error"] is not None) == ("safe", True)


def test_a_script_in_bfloat16_is_judged_in_fp16(cli):
    write(**LOUD, dtype="bfloat16")
    assert scan(cli, "generate.py")["findings"][0]["module"] == "Decoder.0"


LABELS = """
import torch
from torch import nn
torch.manual_seed(0)
class Tagger(nn.Sequential):
    def forward(self, x): return super().forward(x).argmax(-1){result}
model = Tagger(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 8))
model[0].weight.data *= {gain}
model.half().eval()
with torch.no_grad():
    for _ in range(3): print(model(8 * torch.randn(16, 32).half()))
"""


@pytest.mark.parametrize("result", ["", ".tolist()"], ids=["a tensor", "a list"])
def test_a_model_that_returns_labels_is_judged_by_its_scores(cli, result):
    Path("generate.py").write_text(LABELS.format(gain=1, result=result))
    assert scan(cli, "generate.py")["verdict"] == "safe"
    Path("generate.py").write_text(LABELS.format(gain=2e4, result=result))
    report = scan(cli, "generate.py")
    assert (report["verdict"], report["findings"][0]["module"], cli("tune").exit_code) == ("broken", "0", 0)
    assert "0" in json.loads(Path("precision_map.json").read_text())["reasons"]


def test_skipping_calls_asks_for_the_flag(cli):
    write(steps=2)
    refused = cli("scan", "generate.py", "--skip", 2)
    assert (refused.exit_code, "--mode inference" in " ".join(refused.output.split())) == (2, True)


def test_labels_that_are_chosen_from_nan_are_found_late_in_a_long_run(cli):
    source = LABELS.format(gain=40, result="").replace("_ in range(3)", "at in range(44)")
    Path("generate.py").write_text(source.replace("8 * torch", "(4e3 if at == 37 else 1) * torch"))
    report = scan(cli, "generate.py", "--steps", 2)
    assert (report["verdict"], report["findings"][0]["module"]) == ("broken", "0")


EVALUATE = """
import torch
from tests import zoo
model = zoo.mlp().to(torch.{dtype}).eval()
model[0].weight.data.fill_(2); model[2].weight.data /= 100
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with torch.set_grad_enabled({grad}), torch.autocast("cpu", torch.float16, enabled="{dtype}" == "float"):
    for at, (x, label) in enumerate(zoo.data({calls})):
        out = model((x * (2e3 if at == {loud} else 1)).abs().to(torch.{dtype}))
        print(out.float().std().item(), file=open("log.txt", "a"))
{then}
"""


def write_evaluation(**changes):
    defaults = {"dtype": "half", "grad": False, "calls": 5, "loud": None, "then": ""}
    Path("main.py").write_text(EVALUATE.format(**defaults | changes))


@pytest.mark.parametrize("dtype", ["half", "float"], ids=["halved", "under autocast"])
def test_a_script_that_makes_an_optimizer_and_only_evaluates_is_judged_as_inference(cli, dtype):
    write_evaluation(dtype=dtype)
    report = scan(cli, "main.py", "--steps", 2)
    assert (report["verdict"], report["run"]["mode"]) == ("safe", "inference")
    assert "never trained" in report["run"]["caveats"][0]


@pytest.mark.parametrize(("dtype", "loud"), [("half", 3), ("float", 70)], ids=["halved", "late under autocast"])
def test_a_fault_in_such_an_evaluation_is_cured(cli, dtype, loud):
    write_evaluation(dtype=dtype, calls=loud + 2, loud=loud)
    report = scan(cli, "main.py", "--steps", 2)
    assert (report["verdict"], report["findings"][0]["module"], cli("tune").exit_code) == ("broken", "0", 0)
    Path("log.txt").unlink()
    assert cli("run", "--map", "precision_map.json", "main.py").exit_code == 0
    assert "nan" not in Path("log.txt").read_text()


@pytest.mark.parametrize("changes", [{"grad": True}, {"then": "raise KeyError"}], ids=["with gradients", "it raises"])
def test_a_script_that_may_have_meant_to_train_is_not_judged_as_inference(cli, changes):
    write_evaluation(**changes)
    result = cli("scan", "main.py", "--device", "cpu")
    assert result.exit_code != 0
    assert ("--mode inference" in result.output) == ("grad" in changes)


def test_an_evaluation_with_gradients_ends_with_the_command_that_scans_it_as_inference(cli):
    write_evaluation(grad=True)
    result = cli("scan", "main.py", "--device", "cpu", "--steps", 2, "--", "--name", "a b")
    command = result.stdout.splitlines()[-1].strip()
    assert result.stdout.startswith("inconclusive")
    assert command == "fp16doctor scan --mode inference --steps 2 --device cpu main.py -- --name 'a b'"
    assert cli(*shlex.split(command)[1:]).stdout.startswith("safe")


def test_calls_without_gradients_before_the_first_step_stay_a_part_of_it(cli):
    teacher = "with torch.no_grad(), torch.autocast('cpu'): soft = sum(teacher(x * gain) for gain in (1e5, 1, 1))"
    source = LOOP.replace("optimizer.zero_grad()", teacher)
    setup, loss = "teacher = torch.nn.Linear(32, 1)", "loss = loss + 1e-6 * (out * soft.float()).mean()"
    report = scan_loop(cli, "--steps", 1, setup=setup, loss=loss, source=source)
    assert (report["verdict"], report["run"]["mode"]) == ("broken", "autocast")
    assert not any("compared with FP32" in line for line in report["run"]["caveats"])
