"""transformers' `Trainer` and accelerate get the promised batches: in every epoch, on resume and on two processes."""

import pytest
import torch
import transformers
from accelerate import Accelerator

import ldata
from tests.ranks import Job
from tests.support import toy_module, toy_rows, write_rows

EPOCHS, STEPS = 3, 4


class Recording(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, row_ids, **others):
        self.seen.append(row_ids.tolist())
        return {"loss": self.weight**2}


def data_and_promise(path, rank, world_size, workers):
    data = toy_module(path, sampler=ldata.ShuffleSampler(5), split=ldata.NoSplit(), num_workers=workers)
    places = [(epoch, step) for epoch in range(EPOCHS) for step in range(STEPS)]
    batches = [data.batch_at(step, epoch=epoch, rank=rank, world_size=world_size) for epoch, step in places]
    return data, [batch["row_ids"].tolist() for batch in batches]


def under_transformers(arguments):
    path, folder, workers = arguments
    options = {"num_train_epochs": EPOCHS, "save_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    settings = transformers.TrainingArguments(folder, **options)
    data, promised = data_and_promise(path, settings.process_index, settings.world_size, int(workers))

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return data.train_dataloader()

    for steps_done in (0, 6, 8):  # from the start, from within an epoch, and from the end of one
        model = Recording()
        Trainer(model, settings).train(f"{folder}/checkpoint-{steps_done}" if steps_done else None)
        assert model.seen == promised[steps_done:]
        torch.distributed.barrier()


def under_accelerate(arguments):
    path, _, workers = arguments
    accelerator = Accelerator(cpu=True)
    data, promised = data_and_promise(path, accelerator.process_index, accelerator.num_processes, int(workers))
    loader = accelerator.prepare(data.train_dataloader())
    assert [batch["row_ids"].tolist() for _ in range(EPOCHS) for batch in loader] == promised

    loader = accelerator.prepare(data.train_dataloader())
    loader.set_epoch(1)
    assert [batch["row_ids"].tolist() for batch in accelerator.skip_first_batches(loader, 2)] == promised[6:8]
    loader.set_epoch(2)
    assert [batch["row_ids"].tolist() for batch in loader] == promised[8:]
    accelerator.wait_for_everyone()


@pytest.mark.parametrize(("run", "workers"), [(under_transformers, 0), (under_accelerate, 1)])
def test_on_two_processes(run, workers, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", toy_rows(18))
    with Job(run, [[path, tmp_path / "run", workers]] * 2, tmp_path / "log") as job:
        assert job.statuses() == [0, 0], (tmp_path / "log").read_text()
