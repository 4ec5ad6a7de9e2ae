"""The probe: a head solved on frozen features, and chosen by cross-validation. Arrays in and out.

The heads `average`, `token`, `lrbp` and `fused` are all linear in a fixed expansion of the
features (`design`). That makes each fit a convex problem (`solvers`), cheap enough to try many
ways (`search`). The winner's second-order part is then co-decomposed into `LowRankBilinear`.
"""
