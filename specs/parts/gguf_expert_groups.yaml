# parts/gguf_routing, for experts that are chosen from the best groups.
spec_version: 1
extends: gguf_routing

weights:
  gguf:
    config:
      n_group: $expert_group_count or 1
      topk_group: $expert_group_used_count or $config.n_group
    fixed: {expert_group_count: $remove, expert_group_used_count: $remove}
    derived: {drops_groups: $topk_group < $n_group}
    metadata:  # llama.cpp stops on groups of which all are used
      expert_group_count: $n_group if $drops_groups else null
      expert_group_used_count: $topk_group if $drops_groups else null
