"""TRL's GRPOTrainer, which samples its own batches from the model that it trains."""

from datasets import Dataset
from tiny_language import SETTINGS, llama, phrase, print_losses, tokenizer
from trl import GRPOConfig, GRPOTrainer


def variety(completions, **_):
    return [float(len(set(text.split()))) for text in completions]


trainer = GRPOTrainer(
    llama(),
    reward_funcs=variety,
    args=GRPOConfig(**SETTINGS, learning_rate=1e-3, num_generations=4, max_completion_length=6),
    train_dataset=Dataset.from_list([{"prompt": phrase(start, 3)} for start in range(32)]),
    processing_class=tokenizer(),
)
trainer.train()
print_losses(trainer)
