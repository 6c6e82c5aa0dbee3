"""Each kind of edit, on the smallest program that needs it. `fix` proves its patch, so these check what it wrote."""

import runpy
import textwrap
from pathlib import Path

import pytest
import torch


def model_file(forward, setup="pass"):
    return f"""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.eps = nn.Linear(16, 16), nn.Linear(16, 16), 1e-12
        {setup}

    def forward(self, x):
{textwrap.indent(textwrap.dedent(forward).strip(), " " * 8)}

def build_model():
    return Net()

def batches():
    return [torch.randn(24, 16) for _ in range(4)]

def loss(model, x):
    return F.mse_loss(model(x).float()[:, :16], x)

def infer(model, x):
    return model(x)
"""


def script(step, loss="F.mse_loss(model(x), x)"):
    return f"""
model = nn.Linear(16, 16)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
scaler = torch.amp.GradScaler("cpu")
for index in range(12):
    x = torch.randn(64, 16)
    with torch.autocast("cpu", torch.float16):
        loss = {loss}
{textwrap.indent(textwrap.dedent(step).strip(), " " * 4)}
"""


NORM = """
h = self.a(x) * 600
power = (h * h).mean(-1, keepdim=True)
return self.b(h * torch.rsqrt(power))
"""


def test_under_autocast_an_operand_is_widened_and_nothing_is_narrowed(fixed):
    result = fixed(model_file(NORM))
    assert (result.exit_code, result.added) == (0, ["power = (h.float() * h.float()).mean(-1, keepdim=True)"])
    assert "In FP32 the results are as before." in result.said


def test_in_inference_the_result_is_narrowed_for_the_layer_that_reads_it(fixed):
    result = fixed(model_file(NORM), "--mode", "inference")
    assert result.added[1:] == ["return self.b((h * torch.rsqrt(power)).to(x.dtype))"]


def test_a_layer_is_guarded_and_the_other_layer_on_its_line_stays_outside_the_guard(fixed):
    result = fixed(model_file("return self.b(self.a(x) * 1e3).float() / 1e6", "self.b.weight.data *= 1e3"))
    assert result.added == [
        "operand = (self.a(x) * 1e3).float()",
        "with torch.autocast(operand.device.type, enabled=False):",
        "return self.b(operand).float() / 1e6",
    ]


def test_a_layer_with_fp16_weights_gets_fp32_copies_of_them(fixed):
    source = model_file("return self.b(self.a(x) * 1e3) / 1e6", "self.b.weight.data *= 1e3")
    (line,) = fixed(source, "--mode", "inference").added
    assert "F.linear((self.a(x) * 1e3).float(), self.b.weight.float(), None if self.b.bias is None else" in line


def test_a_scale_moves_before_its_product_which_stays_in_fp16(fixed):
    result = fixed(model_file("h = self.a(x) * 200\nscores = h @ h.T\nreturn scores / 2e4 * 0.1"))
    assert result.added == ["scores = (h / 2e4) @ h.T", "return scores * 0.1"]


def test_a_masks_constant_comes_from_finfo(fixed):
    result = fixed(model_file("h = self.a(x)\nreturn h.masked_fill(x > 1, -1e9).softmax(-1)"))
    assert result.added == ["return h.masked_fill(x > 1, torch.finfo(h.dtype).min).softmax(-1)"]


def test_a_variable_that_is_changed_in_place_is_bound_anew_and_not_copied(fixed):
    result = fixed(model_file("h = self.a(x) * 1e3\nh.mul_(1e3)\nreturn h / 1e6"))
    assert result.added == ["h = h.float()"]


def test_an_eps_is_raised_where_fp32_alone_is_no_cure(fixed):
    # A row of zeros sends back a gradient of 1 / eps, which no scale fits into FP16.
    forward = (
        "h = (x * (torch.arange(24) > 0)[:, None]) @ self.a.weight\nreturn h / (h.abs().amax(-1, True) + self.eps)"
    )
    result = fixed(model_file(forward))
    assert result.exit_code == 0
    assert "max(self.eps, 1e-" in result.added[0]
    assert result.said.count("Raise the eps from 1e-12") == 1


def test_a_loss_on_probabilities_takes_their_logits(fixed):
    result = fixed(script(BACKWARD + STEP, "F.binary_cross_entropy(model(x).sigmoid(), (x > 0).float())"))
    assert result.added == ["loss = F.binary_cross_entropy_with_logits(model(x), (x > 0).float())"]


BACKWARD = "optimizer.zero_grad()\nscaler.scale(loss).backward()\n"
CLIP, STEP = "nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n", "scaler.step(optimizer)\nscaler.update()\n"
UNSCALE = "scaler.unscale_(optimizer)\n"


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        pytest.param(CLIP + STEP, UNSCALE + CLIP + STEP, id="no unscale"),
        pytest.param(CLIP + UNSCALE + STEP, UNSCALE + CLIP + STEP, id="late unscale"),
        pytest.param("optimizer.step()", STEP, id="past the scaler"),
        pytest.param("scaler.step(optimizer)", STEP, id="no update"),
        pytest.param(
            UNSCALE + CLIP + "if index % 2:\n" + textwrap.indent(STEP, "    "),
            "if index % 2:\n" + textwrap.indent(UNSCALE + CLIP + STEP, "    "),
            id="unscale while accumulating",
        ),
    ],
)
def test_a_loops_calls_are_put_in_order(fixed, wrong, right):
    assert fixed(script(BACKWARD + wrong), "--steps", 4).exit_code == 0
    assert Path("program.py").read_text().endswith(script(BACKWARD + right))


def test_a_file_that_never_binds_the_name_torch_gets_the_import(fixed):
    source = model_file("h = self.a(x)\nreturn h.masked_fill(x > 1, -1e9).softmax(-1)").replace("torch.randn", "randn")
    result = fixed(source, header='"""About."""\n\nfrom torch import nn, randn\nfrom torch.nn import functional as F\n')
    assert result.exit_code == 0
    assert Path("program.py").read_text().startswith('"""About."""\n\nimport torch\nfrom torch import nn')


def test_a_whole_model_is_never_put_in_fp32_to_cure_one_layer(fixed):
    source = """
    def build_model():
        return nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16))

    def batches():
        return [torch.randn(24, 16) * 1e5 for _ in range(4)]

    def loss(model, x):
        return model(x).float().square().mean()
    """
    result = fixed(source)
    assert (result.exit_code, result.added) == (1, [])
    assert result.said.startswith("no patch")
    assert result.said.endswith("fp16doctor tune")


def test_a_return_that_never_ran_is_cast_back_too(fixed):
    forward = (
        "h = self.a(x) * 600\ny = h * torch.rsqrt((h * h).mean(-1, True))\nif self.training:\n    return y, h\nreturn y"
    )
    assert fixed(model_file(forward), "--mode", "inference").added[1:] == [
        "return y.to(x.dtype), h",
        "return y.to(x.dtype)",
    ]


def test_a_criterion_that_other_code_may_call_is_left_as_it_is(fixed):
    source = "criterion = nn.BCELoss()" + script(BACKWARD + STEP, "criterion(model(x).sigmoid(), (x > 0).float())")
    assert fixed(source).added == ["loss = F.binary_cross_entropy_with_logits(model(x), (x > 0).float())"]


def test_unscale_is_under_the_same_condition_as_the_step(fixed):
    step = "if scaler is None:\n    optimizer.step()\nelse:\n" + textwrap.indent(STEP, "    ")
    assert fixed(script(BACKWARD + CLIP + step)).added == ["if not (scaler is None):", UNSCALE.strip()]


def scaled_steps(count, offset):
    """The loop of an `epoch` function, indented for its body."""
    return f"""for _ in range({count}):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(x), x[:, :1] + {offset})
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()"""


def test_a_scaler_whose_arguments_are_local_keeps_them(fixed):
    source = f"""
    model = nn.Linear(16, 1)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(32, 16)

    def epoch(config):
        scaler = torch.amp.GradScaler("cpu", growth_interval=config["growth"])
        {scaled_steps(4, offset=50)}

    for _ in range(12):
        epoch({{"growth": 100}})
    """
    assert fixed(source, "--steps", 16).added == [
        'if getattr(epoch, "grad_scaler", None) is None:',
        'epoch.grad_scaler = torch.amp.GradScaler("cpu", growth_interval=config["growth"])',
        "scaler = epoch.grad_scaler",
    ]


@pytest.mark.parametrize(
    "body", ["epoch(torch.amp.GradScaler('cpu'))", "scaler = torch.amp.GradScaler('cpu'); total = 0; epoch(scaler)"]
)
def test_nothing_but_the_scaler_is_moved_out_of_a_loop(fixed, body):
    source = f"""
    model = nn.Linear(16, 1)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(32, 16)

    def epoch(scaler):
        {scaled_steps(8, offset=5)}

    for _ in range(6):
        {body}
    """
    assert "LP024" in fixed(source, "--steps", 24).said
    assert Path("program.py").read_text().endswith(textwrap.dedent(source))


def test_a_statement_that_shares_a_line_with_a_late_unscale_is_not_deleted(fixed):
    fixed(script(BACKWARD + CLIP + "scaler.unscale_(optimizer); print(index)\n" + STEP))
    assert "print(index)" in Path("program.py").read_text()


def test_only_what_uses_the_gradients_moves_down_to_the_step(fixed):
    uses, other = f"norm = {CLIP}print(norm)\n", "print(loss.item())\n"
    result = fixed(
        script(f"{BACKWARD}{UNSCALE}{uses}{other}if index % 2:\n{textwrap.indent(STEP, '    ')}"), "--steps", 4
    )
    right = f"{BACKWARD}{other}if index % 2:\n{textwrap.indent(UNSCALE + uses + STEP, '    ')}"
    assert result.exit_code == 0
    assert Path("program.py").read_text().endswith(script(right))


def test_a_small_coefficient_beside_an_eps_is_not_raised(fixed):
    forward = (
        "h = (x * (torch.arange(24) > 0)[:, None]) @ self.a.weight\n"
        "return h / (h.abs().amax(-1, True) + 1e-12) + 1e-7 * h"
    )
    result = fixed(model_file(forward))
    assert result.exit_code == 0
    assert "1e-7 * h" in Path("program.py").read_text()


def test_a_scale_does_not_move_past_a_bias(fixed):
    forward = "h = self.a(x) * 200\nreturn F.linear(h, h[:16], self.b.bias) / 2e4"
    result = fixed(model_file(forward, "self.b.bias.data *= 0.01"), "--mode", "inference")
    assert result.exit_code == 0
    assert "Scale an operand" not in result.said


def test_a_tuple_in_a_return_that_never_ran_is_not_cast_as_a_tensor(fixed):
    forward = """
    h = self.a(x) * 600
    y = h * torch.rsqrt((h * h).mean(-1, True))
    outputs = (y, x)
    if x.dim() == 3:
        return (y,) + (x,)
    if x.dim() == 4:
        return outputs
    return y
    """
    assert fixed(model_file(forward), "--mode", "inference").added[1:] == ["return y.to(x.dtype)"]


def test_a_cast_to_another_tensors_type_still_moves_to_its_device(fixed):
    result = fixed(model_file("h = self.a(x)\nreturn h + (torch.arange(16.0) * 1e4).type_as(h) / 1e5"))
    assert result.added == ["return h + (torch.arange(16.0) * 1e4).to(h.device) / 1e5"]


@pytest.mark.parametrize("rest", ["if self.training:\n    y = y + 1", "y *= 2"])
def test_a_result_is_cast_back_after_a_branch_or_an_update_in_place(fixed, rest):
    forward = f"h = self.a(x) * 600\ny = h * torch.rsqrt((h * h).mean(-1, True))\n{rest}\nreturn y"
    assert fixed(model_file(forward), "--mode", "inference").added[1:] == ["return y.to(x.dtype)"]


def test_an_update_in_place_by_a_literal_is_widened(fixed):
    forward = "h = self.a(x) * 600\nh **= 2\nreturn self.b(h / 1e5)"
    result = fixed(model_file(forward), "--mode", "inference")
    assert result.added == ["h = h.float()", "return self.b((h / 1e5).to(x.dtype))"]


def rotary(angles):
    forward = f"{angles}\nh = self.a(x)\nreturn self.b(h * angles.cos().to(h.dtype))"
    setup = 'self.register_buffer("inv_freq", 1e4 ** -(torch.arange(16) / 16))'
    return model_file(forward, setup).replace("randn(24,", "randn(2000,")


def test_an_outer_product_by_einsum_is_guarded_from_autocast(fixed):
    result = fixed(rotary('angles = torch.einsum("i,j->ij", torch.arange(len(x)).float(), self.inv_freq)'))
    assert result.added == ["with torch.autocast(x.device.type, enabled=False):"]


@pytest.mark.parametrize("scaling", ["scores = scores / 2e4", "scores /= 2e4"])
def test_a_scale_on_a_line_of_its_own_moves_before_the_product(fixed, scaling):
    result = fixed(model_file(f"h = self.a(x) * 200\nscores = h @ h.T\n{scaling}\nreturn scores"))
    assert result.exit_code == 0
    assert "scores = (h / 2e4) @ h.T\n        return scores\n" in Path("program.py").read_text()


def test_a_scale_under_a_condition_stays_there(fixed):
    result = fixed(model_file("h = self.a(x) * 200\nscores = h @ h.T\nif self.eps:\n    scores /= 2e4\nreturn scores"))
    assert result.exit_code == 0
    assert "if self.eps:\n            scores /= 2e4" in Path("program.py").read_text()


@pytest.mark.parametrize(
    "angles",
    [
        "angles = torch.arange(len(x)).float()[:, None] * self.inv_freq[None].float()",
        "t = torch.arange(len(x)).type_as(self.inv_freq)\nangles = torch.outer(t, self.inv_freq)",
    ],
)
def test_a_buffer_that_half_rounds_is_read_from_an_fp32_copy(fixed, angles):
    assert fixed(rotary(angles), "--mode", "inference").exit_code == 0
    model, x = runpy.run_path("program.py")["build_model"](), torch.randn(2000, 16)
    wanted = model(x)
    assert (model.half()(x.half()) - wanted).norm() < 0.003 * wanted.norm()


def test_a_buffer_that_the_model_updates_is_not_copied(fixed):
    angles = "angles = torch.arange(len(x)).float()[:, None] * self.inv_freq.float()"
    source = rotary(f"if self.training:\n    self.inv_freq.data.mul_(0.99)\n{angles}")
    assert fixed(source, "--mode", "inference").added == []


def test_the_default_eps_of_normalize_is_raised(fixed):
    forward = "h = (x * (torch.arange(24) > 0)[:, None]) @ self.a.weight\nreturn self.b(F.normalize(h, dim=-1))"
    (line,) = fixed(model_file(forward)).added
    assert "F.normalize(h, dim=-1, eps=1e-" in line
