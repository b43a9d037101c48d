import pytest

import specloom


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "albert"}, '"albert" is an encoder that has no spec'),
        ({"model_type": "t5"}, '"t5" is an encoder-decoder, which is out of scope'),
        ({"model_type": "bart"}, '"bart" is an encoder-decoder, which is out of scope'),
        ({"model_type": "mine", "is_encoder_decoder": True}, '"mine" is an encoder-decoder, which is out of scope'),
        ({"model_type": "vit"}, '"vit" is no causal language model, which is out of scope'),
        ({"model_type": "cpmant"}, 'no spec has the model_type "cpmant"'),
        ({"model_type": "mine", "text_config": {"model_type": "weft"}}, "Its text model is a weft"),
    ],
)
def test_a_type_with_no_spec_is_told_why(config, words):
    with pytest.raises(specloom.SpecloomError, match=words):
        specloom.from_config(config)
