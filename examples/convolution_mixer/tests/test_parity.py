from specloom_convolution.modeling import ConvolutionLM

import specloom


def test_parity():
    specloom.fuzz("convolution_lm", reference=ConvolutionLM, examples=25).assert_passed()
