import torch

from halfbyte.methods.moments import MomentSums


def test_large_products_give_the_plain_moments():
    torch.manual_seed(0)
    x, y, sums = torch.randn(1, 800, 500) + 3, torch.randn(1, 800, 100), MomentSums()
    whole = torch.cat([x, y], 2)[0].double().T.cov(correction=0).float()
    for block in zip(x.chunk(2, 1), y.chunk(2, 1), strict=True):
        sums.add(*block)
    moments = sums.moments()
    torch.testing.assert_close(moments.covariance[0], whole[:500, :500])
    torch.testing.assert_close(moments.cross[0], whole[500:, :500])
