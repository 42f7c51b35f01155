"""Short rows first: +data=instruct data._target_=length_curriculum.ShortRowsFirst"""

import numpy as np

import ldata


class ShortRowsFirst(ldata.InstructDataModule):
    def plan(self, split, tasks):
        if split != "train":
            return super().plan(split, tasks)
        row_ids = np.concatenate(list(tasks.values()))
        lengths = ldata.pipeline_of(self).prepared.read("input_ids", row_ids).lengths
        rising = {ldata.Task(name="all"): row_ids[np.argsort(lengths, kind="stable")]}
        in_that_order = ldata.SequentialSampler(self.sampler.batch_size, self.sampler.drop_last)
        return in_that_order.plan_training(rising, self.seed)
