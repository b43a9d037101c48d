# Gemma 4: a tower with the layers of its text model, and a position for each axis. E2B and E4B clamp its projections.
spec_version: 1
extends: base

vision:
  config:
    defaults: {hidden_size: 768, intermediate_size: 3072, num_hidden_layers: 16, num_attention_heads: 12,
               num_key_value_heads: 12, head_dim: 64, hidden_activation: gelu_pytorch_tanh, rms_norm_eps: 1e-6,
               rope_theta: 100.0, pooling_kernel_size: 3, patch_size: 16, position_embedding_size: 10240,
               use_clipped_linears: false, standardize: false, outer.image_token_id: 258880, both_ways: false}
    constraints:
      $rope_parameters.rope_type in [default, axial]: a tower's rotary positions are not scaled

  norm: {block: rms_norm, eps: $rms_norm_eps}
  patches:
    size: $patch_size
    pixels: placed_patches
    scale: 2
    shift: -1
    positions: {rows: 2 * $position_embedding_size, lookup: by_axis}
    merge: $pooling_kernel_size

  layer:
    mixer:
      norm: [before, after]
      block: clamped_attention if $use_clipped_linears else attention
      sees: all
      heads: $num_attention_heads
      kv_heads: $num_key_value_heads
      head_dim: $head_dim
      qk_norm: per_head
      values: {norm: {weight: false}}
      scores: {scale: 1}
      rope: {settings: {rope_theta: $rope_parameters.rope_theta}, grid: {columns_first: true}}
    ffn:
      norm: [before, after]
      block: clamped_mlp if $use_clipped_linears else gated_mlp
      width: $intermediate_size
      activation: $hidden_activation

  final_norm: false
  projector: {merge: mean, scale: sqrt($hidden_size), standardize: $standardize, merged_norm: {weight: false}}

  prompt:
    processor: Gemma4Processor
    filler: $text.pad_token_id or 0
    both_ways: windows if $both_ways or $text.use_bidirectional_attention == vision else false

  weights:
    safetensors:
      prefix: model.vision_tower
      patches: patch_embedder.input_proj
      positions: {name: patch_embedder.position_embedding_table, shape: &table [2, -1, $hidden_size]}
      layer:
        prefix: encoder.layers.{layer}
        mixer:
          norm: input_layernorm
          post_norm: post_attention_layernorm
          q: self_attn.q_proj.linear
          k: self_attn.k_proj.linear
          v: self_attn.v_proj.linear
          out: self_attn.o_proj.linear
          q_norm: self_attn.q_norm
          k_norm: self_attn.k_norm
          # Each axis has its rotary pairs within its own half of a head.
          permuted: &halves {q | k | q_norm | k_norm: {swap: [2, 2], unit: $head_dim // 4}}
          q_bounds: &bounds {prefix: self_attn.q_proj, input_min: input_min, input_max: input_max,
                             output_min: output_min, output_max: output_max}
          k_bounds: {<<: *bounds, prefix: self_attn.k_proj}
          v_bounds: {<<: *bounds, prefix: self_attn.v_proj}
          out_bounds: {<<: *bounds, prefix: self_attn.o_proj}
        ffn:
          norm: pre_feedforward_layernorm
          post_norm: post_feedforward_layernorm
          gate: mlp.gate_proj.linear
          up: mlp.up_proj.linear
          down: mlp.down_proj.linear
          gate_bounds: {<<: *bounds, prefix: mlp.gate_proj}
          up_bounds: {<<: *bounds, prefix: mlp.up_proj}
          down_bounds: {<<: *bounds, prefix: mlp.down_proj}
      projector:
        prefix: /model.embed_vision
        shift: /model.vision_tower.std_bias
        gain: /model.vision_tower.std_scale
        out: embedding_projection
    gguf:
      when: $vision.projector_type == gemma4v
      config:
        head_dim: $shapes['v.blk.0.attn_q_norm.weight'][0]
        num_key_value_heads: $shapes['v.blk.0.attn_k.weight'][0] // $config.head_dim
        position_embedding_size: $shapes['v.position_embd.weight'][1]
        pooling_kernel_size: $vision.projector.scale_factor or 3
        use_clipped_linears: $shapes['v.blk.0.attn_q.input_min'] != null
        standardize: $shapes['v.std_bias'] != null
        both_ways: not $text.embedding_length_per_layer_input  # no file records it, and the published models agree
        placeholder: <|image|>
        special_tokens: {boi_token: <|image>, eoi_token: <image|>, image_token: <|image|>,
                         boa_token: <|audio>, eoa_token: <audio|>, audio_token: <|audio|>}
        image_processor:
          image_processor_type: Gemma4ImageProcessor
          patch_size: $vision.patch_size
          pooling_kernel_size: $config.pooling_kernel_size
      names:
        positions: {name: position_embd, shape: *table}
        permuted: {patches: {swap: [$patch_size * $patch_size, 3], columns: true}}
        layer:
          mixer:
            post_norm: attn_post_norm
            q_norm: attn_q_norm
            k_norm: attn_k_norm
            permuted: *halves
            q_bounds: {<<: *bounds, prefix: attn_q}
            k_bounds: {<<: *bounds, prefix: attn_k}
            v_bounds: {<<: *bounds, prefix: attn_v}
            out_bounds: {<<: *bounds, prefix: attn_out}
          ffn:
            post_norm: ffn_post_norm
            gate_bounds: {<<: *bounds, prefix: ffn_gate}
            up_bounds: {<<: *bounds, prefix: ffn_up}
            down_bounds: {<<: *bounds, prefix: ffn_down}
        projector: {shift: /v.std_bias, gain: /v.std_scale, out: input_projection}
        skip: [mm.a.*]  # the projector for sound

  fuzz:
    always: [hidden_size, intermediate_size, num_hidden_layers, num_attention_heads, num_key_value_heads, patch_size,
             position_embedding_size, outer.image_token_id]
    values:
      num_key_value_heads: [$num_attention_heads, 1]
      head_dim: [8, 12, 20]
      hidden_activation: [gelu_pytorch_tanh, silu]
      rms_norm_eps: [0.01, 0.03]
      rope_parameters: [null, {rope_type: axial, rope_theta: 30.0}]
      pooling_kernel_size: [2, 3]  # with 1, transformers keeps the padding and drops the patches
      position_embedding_size: [19, 30]
      use_clipped_linears: [false, true]
      standardize: [false, true]
