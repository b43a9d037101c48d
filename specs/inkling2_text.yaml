# Inkling 2: Inkling's attention, with length limits, sinks and a gate. Each branch reads a mixture, by attention over
# depth, of the stream and of the sums of earlier runs of layers. The stream starts anew with each run.
spec_version: 1
model_type: inkling2_text
architectures: [Inkling2ForCausalLM]
extends: [parts/gguf, parts/gguf_experts]

config:
  defaults: {num_attention_heads: 48, num_key_value_heads: 8, head_dim: 128, swa_num_attention_heads: 48,
             swa_num_key_value_heads: 8, swa_head_dim: 128, sliding_window_size: 1024, d_rel: 16, rel_extent: 1024,
             log_scaling_n_floor: 128000, log_scaling_alpha: 0.1, qk_l2_clip_threshold: 22.627416997969522,
             rel_l2_clip_threshold: 8.0, conv_kernel_size: 4, n_layers_per_attn_res_block: 6,
             moe_intermediate_size: 2304, n_routed_experts: 384, num_experts_per_tok: 8, route_scale: 8.0,
             mlp_gate_softcap: 4.0, mlp_up_softcap: 25.0, final_logit_softcapping: 30.0, unpadded_vocab_size: 200058,
             rms_norm_eps: 1e-6, max_position_embeddings: 1048576}
  aliases: {sliding_window_size: sliding_window, n_routed_experts: num_local_experts,
            conv_kernel_size: sconv_kernel_size, max_position_embeddings: model_max_length,
            moe_intermediate_size: intermediate_size, route_scale: routed_scaling_factor}
  per_layer:
    layer_types: hybrid_sliding if ($layer + 1) % 6 else hybrid
  derived:
    new_run: $layer % $n_layers_per_attn_res_block == 0
    conv_scale: 1 / sqrt($conv_kernel_size + 1)
  fixed: {scoring_func: sigmoid}
  constraints:
    $unpadded_vocab_size <= $vocab_size: the head cannot have more rows than the vocabulary

norm: {block: rms_norm, eps: $rms_norm_eps}

embedding: {norm: true}

layer:
  mixer_input:
    block: depth_attention
    output: query
    close: $new_run
    match: $layer_types[$layer]
    cases:
      hybrid_sliding: {}
      hybrid: {further: [key, value]}
  key_input:
    match: $layer_types[$layer]
    cases:
      hybrid_sliding: null
      hybrid: {block: identity, input: key, norm: before, output: key}
  value_input:
    match: $layer_types[$layer]
    cases:
      hybrid_sliding: null
      hybrid: {block: identity, input: value, norm: before, output: value}
  mixer:
    input: query
    norm: before
    output: branch
    block: relative_attention
    distances: {profiles: $d_rel, longest: $rel_l2_clip_threshold}
    conv: {taps: $conv_kernel_size}
    longest: $qk_l2_clip_threshold
    v_norm: {weight: false}
    sinks: true
    output_gate: true
    match: $layer_types[$layer]
    cases:
      hybrid_sliding:
        heads: $swa_num_attention_heads
        kv_heads: $swa_num_key_value_heads
        head_dim: $swa_head_dim
        window: $sliding_window_size
        distances: {extent: $sliding_window_size}
        conv: {scale: $conv_scale}
      hybrid:
        heads: $num_attention_heads
        kv_heads: $num_key_value_heads
        head_dim: $head_dim
        kv_inputs: [key, value]
        distances: {extent: $rel_extent}
        temperature: {gain: $log_scaling_alpha, start: $log_scaling_n_floor}
        conv: {dynamic: true, scale: 1 / sqrt(2 * $conv_kernel_size + 1)}
  mixer_conv:
    input: branch
    block: skip_convolution
    conv_taps: $conv_kernel_size
    scale: $conv_scale
    skip_scale: 0 if $new_run else 1
  ffn_input: {block: depth_attention, output: mixture}
  ffn:
    input: mixture
    norm: before
    output: branch
    block: moe
    experts: $n_routed_experts
    width: $moe_intermediate_size
    activation: {function: silu, silu_cap: $mlp_gate_softcap, up_cap: $mlp_up_softcap}
    router: {top_k: $num_experts_per_tok, scoring: sigmoid, choice_bias: buffer, renormalize: true, scale: $route_scale}
  ffn_conv: {input: branch, block: skip_convolution, conv_taps: $conv_kernel_size, scale: $conv_scale}
  head_input:
    match: $layer == $num_hidden_layers - 1
    cases:
      true: {block: depth_attention, skip_scale: 0}
      false: null

head: {tied: false, rows: $unpadded_vocab_size, padding: buffer, soft_cap: $final_logit_softcapping}

weights:
  safetensors:
    prefix: model.llm
    embedding: embed
    embedding_norm: embed_norm
    final_norm: norm
    head: unembed
    head+head_padding: unembed
    layer:
      mixer_input:
        layer_number: max($layer - 1, 0)  # the first layer has no query
        query: attn_res.attn_queries.{layer}
      key_input: {norm: "layers.{layer}.k_input_norm"}
      value_input: {norm: "layers.{layer}.v_input_norm"}
      mixer:
        prefix: layers.{layer}
        norm: [attn_norm, q_input_norm]
        relative_attention:
          prefix: attn
          q: wq_du
          k: wk_dv
          v: wv_dv
          r: wr_du
          gate: gate_attn
          sinks: attn_sink_proj
          out: wo_ud
          q_gain: q_l2_clip.scale
          r_gain: rel_l2_clip.scale
          profiles: {name: rel_logits_proj.proj, transpose: true}
          k_conv: {conv: k_sconv, fixed_taps: k_sconv.static_w, dynamic_taps: k_sconv.weight_proj}
          v_conv: {conv: v_sconv, fixed_taps: v_sconv.static_w, dynamic_taps: v_sconv.weight_proj}
      mixer_conv: {conv: "layers.{layer}.attn_sconv"}
      ffn_input: {query: "attn_res.mlp_queries.{layer}"}
      ffn:
        prefix: layers.{layer}
        norm: mlp_norm
        router: mlp.gate
        choice_bias: mlp.gate.bias
        experts: {prefix: mlp.experts, gate+up: {name: w13_weight, ungroup: width}, down: w2_weight}
      ffn_conv: {conv: "layers.{layer}.mlp_sconv"}
      head_input: {query: attn_res.output_query}
    skip: [model.mtp.*]
  gguf:
    architecture: inkling2
    config:
      intermediate_size: $remove
      num_experts: $remove
      moe_intermediate_size: $expert_feed_forward_length
      unpadded_vocab_size: $vocab_size_unpadded
      layer_types: hybrid_sliding if $attention.sliding_window_pattern[$layer] else hybrid
      _full: (positions($config.layer_types, 'hybrid') or [0])[0]
      _sliding: (positions($config.layer_types, 'hybrid_sliding') or [0])[0]
      num_attention_heads: at($attention.head_count, $config._full)
      num_key_value_heads: at($attention.head_count_kv, $config._full)
      head_dim: $attention.key_length
      swa_num_attention_heads: at($attention.head_count, $config._sliding)
      swa_num_key_value_heads: at($attention.head_count_kv, $config._sliding)
      swa_head_dim: $attention.key_length_swa
      sliding_window_size: $attention.sliding_window
      d_rel: $attention.relative_length
      rel_extent: $attention.relative_extent
      rel_l2_clip_threshold: $attention.relative_clip
      qk_l2_clip_threshold: $attention.qk_clip
      log_scaling_n_floor: $attention.log_scale_floor
      log_scaling_alpha: $attention.log_scale_alpha
      conv_kernel_size: $shortconv.l_cache
      n_layers_per_attn_res_block: $attn_res.block_size
      route_scale: $expert_weights_scale or 1.0
      mlp_gate_softcap: $activation.situ_beta
      mlp_up_softcap: $activation.situ_linear_beta
      final_logit_softcapping: $final_logit_softcapping or null
    fixed: {rope.dimension_count: 0, expert_gating_func: 2, expert_weights_scale: $remove}
    derived:
      slides: $layer_types[$layer] == hybrid_sliding
    metadata:
      attention.head_count: $swa_num_attention_heads if $slides else $num_attention_heads
      attention.head_count_kv: $swa_num_key_value_heads if $slides else $num_key_value_heads
      attention.value_length_swa: $swa_head_dim
      attention.sliding_window_pattern: $slides
      rope.dimension_count: 0
    names:
      head+head_padding: output
      layer:
        mixer_input: {query: attn_res_query}
        key_input: {norm: attn_k_inp_norm}
        value_input: {norm: attn_v_inp_norm}
        mixer:
          norm: attn_norm if $layer_types[$layer] == hybrid_sliding else attn_q_inp_norm
          relative_attention:
            q: attn_q
            k: attn_k
            v: attn_v
            r: attn_rel
            gate: attn_gate
            sinks: attn_sink_proj
            out: attn_output
            q_gain:
              name: attn_q_clip
              shape: [-1, "$swa_head_dim if $layer_types[$layer] == hybrid_sliding else $head_dim"]
            r_gain: {name: attn_rel_clip, shape: [-1, $d_rel]}
            profiles: attn_rel_bias
            k_conv:
              conv: attn_k_conv
              fixed_taps: {name: attn_k_conv, transpose: true}
              dynamic_taps: attn_k_conv_proj
              permuted: &oldest_first {fixed_taps: {swap: [1, $conv_kernel_size], backwards: true}}
            v_conv:
              conv: attn_v_conv
              fixed_taps: {name: attn_v_conv, transpose: true}
              dynamic_taps: attn_v_conv_proj
              permuted: *oldest_first
        mixer_conv: {conv: attn_post_conv}
        ffn_input: {query: {name: ffn_res_query, shape: [-1]}}
        ffn: {experts: {gate: $remove, up: $remove}}
        ffn_conv: {conv: ffn_post_conv}
        head_input: {query: {name: /output_res_query, shape: [-1]}}

fuzz:
  values: {unpadded_vocab_size: [33, $vocab_size], n_layers_per_attn_res_block: [2, 1, 3]}
  always: [unpadded_vocab_size]
