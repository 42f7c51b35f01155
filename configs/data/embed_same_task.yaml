# Contrastive embedder training on batches from one task: docs/embed_same_task.md
defaults:
  - _base
  - collator: in_context
  - /model@_global_.model: embedder
  - _self_
  - override sampler: same_task

_target_: ldata.EmbedSameTaskDataModule
source:
  path: ${ldata.sample:embed_same_task}
num_proc: 1  # processes that prepare the data; each stores its own copy of a shared text

train_group_size: 8
symmetric_train_group_size: 8
max_class_neg: 1000
max_stored_negatives: null  # keeps the first so many of each row's, and tokenises no others
tasks: {}  # NAME: {weight, max_example_num_per_dataset, batch_size, train_group_size, no_in_batch_neg, prompt, type, loss, top_grade}
loss: ${oc.select:model.loss,null}  # it decides how rows are read

eval: {}  # NAME: a file or folder that is scored whole at each validation, or {path, split, prompt, examples, ...}
retrieval_eval_rows: 1000  # of each task's held-out rows, which are also scored as a corpus; 0: none
retrieval_metrics: null  # such as [ndcg@10,map@100]; null: ndcg@10, mrr@10, recall@10 and recall@100

positive_score: null  # the least score of a pair that matches; null: 0.8 of a scale that ends at 1 or at 5
labels_as: auto  # for rows of text and label: classification or clustering

# For a sentence-transformers model or an export, null and auto below mean what it has saved.
query_prefix: null  # such as "query: ", in place of the prompts and the template below
passage_prefix: null
use_prompts: auto  # else true
use_special_tokens: auto  # else true
query_instruction_for_retrieval: null  # for rows without a prompt
query_instruction_format: null  # null: as use_special_tokens says
icl_suffix_str: null  # null: as use_special_tokens says
passage_instruction_for_retrieval: null
passage_instruction_format: "{}{}"
include_prompt: auto  # else true; false leaves what stands before a text out of the pooling
do_lower_case: auto  # else false
encoding_version: null  # 1: as the first release, which takes nothing from the model; null: 2, or a checkpoint's
