"""A step of one `Trainer` script on two ranks: under `onemesh spread`, and under torchrun with DDP."""

import subprocess
import sys
import tempfile
from pathlib import Path

import harness

ROWS, ROUNDS = 16, 4
SCRIPT = """\
import statistics, sys, time, torch, transformers

class Clock(transformers.TrainerCallback):
    ends = []

    def on_step_end(self, *args, **kwargs):
        self.ends.append(time.perf_counter())

transformers.set_seed(0)
sizes = dict(hidden_size=256, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=4)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4096, **sizes))
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4096, (512, 128))]
arguments = transformers.TrainingArguments(
    max_steps=14, per_device_train_batch_size=int(sys.argv[1]), save_strategy="no", report_to=[],
    use_cpu=not torch.cuda.is_available(), ddp_find_unused_parameters=False, disable_tqdm=True,
)
transformers.Trainer(model, arguments, train_dataset=texts, callbacks=[Clock]).train()
if arguments.process_index == 0:
    print(statistics.median(b - a for a, b in zip(Clock.ends[4:], Clock.ends[5:])), file=open("step", "w"))
"""
LAUNCHERS = {
    "spread": ["onemesh", "spread", "-n", "2", "train.py", str(ROWS)],
    "torchrun": ["torch.distributed.run", "--standalone", "--nproc-per-node=2", "train.py", str(ROWS // 2)],
}


def measure() -> list[harness.Result]:
    seconds: dict[str, list[float]] = {name: [] for name in LAUNCHERS}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        for number in range(ROUNDS):
            for name in sorted(LAUNCHERS, reverse=bool(number % 2)):
                command = [sys.executable, "-m", *LAUNCHERS[name]]
                subprocess.run(command, cwd=folder, check=True, capture_output=True)
                seconds[name].append(float(Path(folder, "step").read_text()))
    return [harness.Result("`Trainer` step, 6M Llama, 2 ranks", "torchrun", *seconds.values(), 1.1)]


if __name__ == "__main__":
    harness.main(measure)
