"""The passes that move the operators of a graph onto our kernels.

`rewrite` lists the passes and the patterns, in order. Each pattern is in a file with its replacement: `attention`,
`linear` and `row_pass`. They ask `matcher` for the chain of operators that feeds a matrix. It follows rows back through
views and in-place writes with `dataflow`, and knows what operators compute from `semantics`.
"""
