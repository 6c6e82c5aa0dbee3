"""A full fine-tune with TRL's SFTTrainer."""

from datasets import Dataset
from tiny_language import SETTINGS, llama, phrase, print_losses, tokenizer
from trl import SFTConfig, SFTTrainer

rows = [{"prompt": phrase(start, 3) + " ", "completion": phrase(start + 3, 5)} for start in range(32)]
trainer = SFTTrainer(
    llama(),
    args=SFTConfig(**SETTINGS, learning_rate=1e-3),
    train_dataset=Dataset.from_list(rows),
    processing_class=tokenizer(),
)
trainer.train()
print_losses(trainer)
