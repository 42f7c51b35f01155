"""A triplet loss with a learned margin: +data=embed_same_task model._target_=triplet_loss.TripletObjective"""

import torch

import ldata


class TripletObjective(ldata.EmbedObjective):
    def __init__(self, name, data, **options):
        super().__init__(name, data, **options)
        self.log_margin = torch.nn.Parameter(torch.tensor(-1.5))

    @ldata.hook
    def loss_per_query(self, embedded):
        positive = torch.einsum("bw,bw->b", embedded.queries, embedded.positives)
        negatives = torch.einsum("bw,bnw->bn", embedded.queries, embedded.negatives)
        violations = torch.relu(self.log_margin.exp() + negatives - positive[:, None]) * embedded.is_negative
        mean_violation = violations.sum(dim=1) / embedded.is_negative.sum(dim=1).clamp(min=1)
        return mean_violation - 0.05 * self.log_margin  # without this reward, the margin would shrink to nothing
