"""Each trainer, real: catch promotes the part at fault, and a resumed run ends where an unbroken one does."""

import functools
import types

import lightning
import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import AutocastKwargs, GradScalerKwargs

import fp16doctor
from fp16doctor import InputError
from fp16doctor.integrations import accelerate as with_accelerate
from fp16doctor.integrations import transformers as with_transformers
from fp16doctor.integrations.lightning import PrecisionPlugin
from fp16doctor.runtime.trainer_autocast import remove_accelerates_autocast
from tests import zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
FAULTY = "model.layers.1.mlp.down_proj"
modes = pytest.mark.parametrize("mode", ["autocast", "master"])


@pytest.fixture(autouse=True)
def _fresh_accelerate_state():
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


@pytest.fixture(params=[True, False], ids=["emulated", "stock kernels"])
def options(request):
    return {"catch": True, "emulate_cuda": request.param}


def start(mode):
    return {"schema": 1, "mode": mode, "scaler": {"init_scale": 256, "growth_interval": 3}}


def finish(precision, model):
    result = (
        precision.stats(),
        precision.map.modules,
        [weight.detach().float().tolist() for weight in model.parameters()],
    )
    precision.remove()
    return result


@modes
def test_transformers_trainer(mode, options):
    def run(resume=None):
        settings = {"max_steps": 8, "save_steps": 4, "fp16": True, "use_cpu": True, "disable_tqdm": True}
        arguments = transformers.TrainingArguments("run", gradient_accumulation_steps=2, logging_steps=1, **settings)
        rows = [{"input_ids": row, "labels": row} for row in (torch.arange(200)[:, None] + torch.arange(9)) % 20]
        trainer = transformers.Trainer(zoo.loud_llama(), arguments, train_dataset=rows)
        precision = with_transformers.attach(trainer, start(mode), **options)
        trainer.train(resume)
        norms.append(trainer.state.log_history[-2]["grad_norm"])
        return finish(precision, trainer.model)

    norms = []
    whole = run()
    assert (whole[0]["skipped_steps"], whole[1][FAULTY]) == (1, "fp32")
    assert 0 < norms[0] < 10
    assert run("run/checkpoint-4") == whole


@modes
def test_accelerate(mode, options):
    def run(resume):
        accelerator, model = Accelerator(cpu=True), zoo.loud_net()
        precision = with_accelerate.attach(accelerator, model, start(mode), **options)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        with pytest.raises(InputError, match="before"):
            with_accelerate.attach(accelerator, model)
        if resume:
            accelerator.load_state("state")
        for step, batch in list(enumerate(zoo.data(8)))[4 * resume :]:
            optimizer.zero_grad()
            accelerator.backward(zoo.classify(model, batch))
            norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            assert optimizer.step_was_skipped == (step == 0) == (not norm < 10)
            if step == 3:
                accelerator.save_state("state")
        return finish(precision, model)

    whole = run(False)
    assert whole[1]["0"] == "fp32"
    assert run(True) == whole


@modes
def test_lightning(mode, options):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = zoo.loud_net()

        def training_step(self, batch):
            return zoo.classify(self.net, batch)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def run(epochs, resume=None):
        task, plugin = Task(), PrecisionPlugin(start(mode), root="net", **options)
        quiet = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        trainer = lightning.Trainer(
            accelerator="cpu", plugins=[plugin], max_epochs=epochs, gradient_clip_val=1.0, **quiet
        )
        trainer.fit(task, torch.utils.data.DataLoader(list(zoo.data(4)), batch_size=None), ckpt_path=resume)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return finish(plugin.runtime, task)

    whole = run(2)
    assert (whole[0]["skipped_steps"], whole[1]["0"]) == (1, "fp32")
    run(1)
    assert run(2, "1.ckpt") == whole


def test_a_mapped_transformers_model_saves_generates_captures_outputs_and_compiles(apply):
    model, tokens = zoo.loud_llama(), torch.arange(8)[None]
    wanted = model.generate(tokens, max_new_tokens=4, do_sample=False)
    precision = apply(model, {"loss": "fp32", "modules": {FAULTY: "fp32", "model.layers.0": "fp32"}}, catch=True)
    assert torch.equal(model.generate(tokens, max_new_tokens=4, do_sample=False), wanted)
    with precision.autocast():
        output = model(tokens, labels=tokens, output_hidden_states=True)
    assert (len(output.hidden_states), output.logits.dtype, bool(output.loss.isfinite())) == (3, torch.float32, True)
    model.save_pretrained("saved")
    assert type(transformers.AutoModelForCausalLM.from_pretrained("saved")) is transformers.LlamaForCausalLM

    model = zoo.loud_llama()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with apply(model, {"loss": "fp32", "modules": {FAULTY: "fp32", "model.layers.0": "fp32"}}).autocast():
        assert compiled(tokens, labels=tokens, use_cache=False).loss.item() == pytest.approx(
            output.loss.item(), rel=1e-3
        )


def test_a_map_made_on_the_bare_model_applies_under_peft(apply):
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    model, tokens = peft.get_peft_model(zoo.loud_llama(), config), torch.arange(8)[None]

    def is_finite(modules):
        with apply(model, {"modules": modules}).autocast():
            return bool(model(input_ids=tokens, labels=tokens).loss.isfinite())

    assert not is_finite({})
    assert is_finite({FAULTY: "fp32", "lm_head": "fp32"})
    assert is_finite({f"base_model.model.{FAULTY}": "fp32"})
    assert is_finite({"": "fp32"})


def test_generate_runs_under_the_map_through_peft(options):
    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    model, dtypes = peft.get_peft_model(zoo.loud_llama(), config), {}
    precision = with_accelerate.attach(
        Accelerator(cpu=True), model, {"schema": 1, "modules": {FAULTY: "fp32"}}, **options
    )
    for name in (FAULTY, "lm_head"):
        module = model.get_base_model().get_submodule(name)
        module.register_forward_hook(lambda module, args, output, name=name: dtypes.update({name: output.dtype}))
    model.generate(torch.arange(8)[None], max_new_tokens=2)
    precision.remove()
    assert dtypes == {FAULTY: torch.float32, "lm_head": torch.float16}


def test_accelerates_own_settings_are_kept_and_remove_puts_it_back(options):
    handlers = [GradScalerKwargs(init_scale=32.0), AutocastKwargs(cache_enabled=False)]
    accelerator, model = Accelerator(cpu=True, kwargs_handlers=handlers), zoo.mlp()
    before = dict(vars(accelerator))
    precision = with_accelerate.attach(accelerator, model, **options)
    with accelerator.autocast():
        assert (accelerator.scaler.get_scale(), torch.is_autocast_cache_enabled()) == (32, False)
    precision.remove()
    assert vars(accelerator) == before


def test_lightning_sees_new_weights_after_a_manual_step(options):
    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = torch.nn.Linear(32, 8), False

        def training_step(self, batch):
            self.manual_backward(loss := zoo.classify(self.net, batch))
            self.optimizers().step()
            self.fall = (loss - zoo.classify(self.net, batch)).item()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    task, plugin = Manual(), PrecisionPlugin(start("autocast"), **options)
    trainer = lightning.Trainer(accelerator="cpu", plugins=[plugin], max_steps=1, barebones=True)
    trainer.fit(task, torch.utils.data.DataLoader(list(zoo.data(1)), batch_size=None))
    plugin.runtime.remove()
    assert task.fall > 0.01


def test_two_models_on_one_accelerator_both_resume_and_detach_in_any_order():
    def attached():
        accelerator, models = Accelerator(cpu=True), [zoo.loud_net(), zoo.mlp()]
        before = dict(vars(accelerator))
        return accelerator, before, [with_accelerate.attach(accelerator, model) for model in models]

    (first, before, saved), (second, _, resumed) = attached(), attached()
    saved[0].load_state_dict(fp16doctor.apply(zoo.loud_net(), {"schema": 1, "modules": {"0": "fp32"}}).state_dict())
    second.scaler.load_state_dict(first.scaler.state_dict())
    assert [precision.map.modules for precision in resumed] == [{"0": "fp32"}, {}]
    for precision in saved:
        precision.remove()
    assert vars(first) == before


@pytest.mark.parametrize("prepares", [1, 2])
def test_a_forward_that_a_library_has_patched_outlives_accelerates_autocast(prepares):
    model = zoo.mlp()

    @functools.wraps(type(model).forward)
    def forward(self, x):
        return self[0](x)

    model.forward = types.MethodType(forward, model)
    accelerator = Accelerator(cpu=True)
    accelerator.native_amp = True
    for _ in range(prepares):
        accelerator.prepare_model(model)
    remove_accelerates_autocast(model)
    assert model.forward.__func__ is forward
