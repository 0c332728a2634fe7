"""An op that is like an earlier one is imported as it would be alone."""

import spmdsim


def imported(arguments, body):
    return spmdsim.load(f"func.func @main({arguments}) {{\n{body}\nreturn\n}}").source.main.instructions


def test_a_dynamic_pad_with_constant_edges_is_a_pad_after_one_without():
    types = "(tensor<4xf32>, tensor<f32>, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<6xf32>"
    ops = imported(
        "%x: tensor<4xf32>, %fill: tensor<f32>, %edge: tensor<1xi32>",
        f"""%zero = stablehlo.constant dense<0> : tensor<1xi32>
        %one = stablehlo.constant dense<1> : tensor<1xi32>
        %a = stablehlo.dynamic_pad %x, %fill, %edge, %edge, %zero : {types}
        %b = stablehlo.dynamic_pad %x, %fill, %one, %one, %zero : {types}""",
    )
    assert [op.op for op in ops[2:]] == ["dynamic_pad", "pad"]


def test_like_reductions_keep_their_own_combiners():
    types = "(tensor<4xf32>, tensor<f32>) -> tensor<f32>"
    ops = imported(
        "%x: tensor<4xf32>, %init: tensor<f32>",
        f"""%two = stablehlo.constant dense<2.0> : tensor<f32>
        %a = stablehlo.reduce(%x init: %init) applies stablehlo.add across dimensions = [0] : {types}
        %b = stablehlo.reduce(%x init: %init) applies stablehlo.maximum across dimensions = [0] : {types}
        %c = stablehlo.reduce(%x init: %init) across dimensions = [0] : {types}
        reducer(%p: tensor<f32>, %q: tensor<f32>) {{
          %r = stablehlo.multiply %p, %two : tensor<f32>
          stablehlo.return %r : tensor<f32>
        }}""",
    )
    combiners = [[inner.op for inner in op.regions[0].instructions] for op in ops[1:]]
    assert combiners == [["add"], ["maximum"], ["constant", "multiply"]]
