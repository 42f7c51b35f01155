"""Short rows first: +data=instruct data._target_=length_curriculum.ShortRowsFirst"""

import numpy as np

import ldata


class ShortRowsFirst(ldata.InstructDataModule):
    def plan(self, split, tasks):
        plan = super().plan(split, tasks)
        if split != "train":
            return plan
        # The rows of the usual first epoch, so that the weights in data.tasks still count.
        row_ids = np.concatenate([plan.row_ids(0, step) for step in range(len(plan))])
        lengths = ldata.pipeline_of(self).prepared.read("input_ids", row_ids).lengths
        rising = {ldata.Task(name="all"): row_ids[np.argsort(lengths, kind="stable")]}
        return ldata.SequentialSampler(self.sampler.batch_size).plan_training(rising, self.seed)
