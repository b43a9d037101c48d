"""The differentiable form of each operation."""

from specloom.kernels import ops
from specloom.training.autograd import attention, delta_rule, linear, pointwise, recurrent
from specloom.training.autograd.frame import Frame
from specloom.training.autograd.references import run_reference

_FORMS = attention.FORMS | delta_rule.FORMS | linear.FORMS | pointwise.FORMS | recurrent.FORMS


def run(op: ops.Op, frame: Frame) -> None:
    _FORMS.get(type(op), run_reference)(op, frame)
