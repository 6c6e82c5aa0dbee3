"""TRL's DPOTrainer, with a frozen reference model."""

from datasets import Dataset
from tiny_language import SETTINGS, llama, phrase, print_losses, tokenizer
from trl import DPOConfig, DPOTrainer

rows = [
    {"prompt": phrase(start, 3) + " ", "chosen": phrase(start + 3, 5), "rejected": phrase(start, 4, stride=5)}
    for start in range(32)
]
trainer = DPOTrainer(
    llama(),
    ref_model=llama(),
    args=DPOConfig(**SETTINGS, learning_rate=1e-3),
    train_dataset=Dataset.from_list(rows),
    processing_class=tokenizer(),
)
trainer.train()
print_losses(trainer)
