"""LoRA on 4-bit weights, under Trainer. With --overflow, the second layer's down_proj overflows FP16."""

import sys

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False))
if "--overflow" in sys.argv:
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data *= 1e3
    mlp.down_proj.weight.data *= 3e4
model.save_pretrained("base")

quantisation = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
model = LlamaForCausalLM.from_pretrained("base", quantization_config=quantisation, device_map="auto")
model = prepare_model_for_kbit_training(model)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

rows = [{"input_ids": ids, "labels": ids} for ids in (torch.randint(64, (96, 1)) + torch.arange(12)) % 64]
arguments = TrainingArguments(
    "out",
    fp16=True,
    max_steps=12,
    per_device_train_batch_size=8,
    learning_rate=5e-3,
    optim="paged_adamw_8bit",
    logging_steps=1,
    logging_nan_inf_filter=False,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()
print("losses", *(row["loss"] for row in trainer.state.log_history if "loss" in row))
