"""LoRA under Trainer, merged at the end. With --overflow, the second layer's down_proj overflows FP16."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False))
if "--overflow" in sys.argv:
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data *= 1e3
    mlp.down_proj.weight.data *= 3e4
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

rows = [{"input_ids": ids, "labels": ids} for ids in (torch.randint(64, (96, 1)) + torch.arange(12)) % 64]
arguments = TrainingArguments(
    "out",
    fp16=True,
    max_steps=12,
    per_device_train_batch_size=8,
    learning_rate=5e-3,
    logging_steps=1,
    logging_nan_inf_filter=False,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()
print("losses", *(row["loss"] for row in trainer.state.log_history if "loss" in row))

merged, ids = model.merge_and_unload().eval(), rows[0]["input_ids"][None].to(arguments.device)
with torch.no_grad(), torch.autocast(ids.device.type, torch.float16):
    print("merged", merged(input_ids=ids, labels=ids).loss.item())
