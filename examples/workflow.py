"""From a DataFrame through SFT and GRPO to a paired evaluation. It runs on a CPU: python examples/workflow.py"""

import re

import pandas as pd

from trainer import evaluate, sft, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

table = pd.DataFrame([(a, b) for a in range(10, 100) for b in range(10, 100)], columns=["a", "b"])
table = table.sample(400, random_state=0)
table["prompt"] = [[{"role": "user", "content": f"Add {a} to {b}."}] for a, b in zip(table.a, table.b, strict=True)]
table["answer"] = table.a + table.b
worked, practice, held_out = table[:16], table[16:200], table[200:]


def accuracy(completions: list[list[dict[str, str]]], answer: list[int], **_: object) -> list[float]:
    found = [re.findall(r"\d+", completion[-1]["content"])[-1:] for completion in completions]
    return [float(numbers == [str(right)]) for numbers, right in zip(found, answer, strict=True)]


solutions = [[{"role": "assistant", "content": f"{row.a} + {row.b} = {row.answer}"}] for row in worked.itertuples()]
sft_settings = {"data.train_batch_size": 8, "trainer.total_epochs": 2, "optim.lr": 5e-5}
warmed_up = sft(MODEL, worked.assign(completion=solutions), "checkpoints/sums/sft", sft_settings)

length = {"data.max_prompt_length": 64, "data.max_response_length": 20}
grpo_settings = length | {"trainer.total_training_steps": 8, "actor_rollout_ref.actor.optim.lr": 1e-5}
trained = train(warmed_up.final, practice, accuracy, "checkpoints/sums/grpo", grpo_settings)

result = evaluate(trained.final, held_out, accuracy, "checkpoints/sums/evaluation", length, compare=MODEL)
print(result.metrics)
