"""torch_geometric's names, or None where it cannot be imported, as on a torch that is too new for it."""

__all__ = ["Batch", "Data", "GCNConv", "global_mean_pool"]

try:
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_mean_pool
except Exception:  # it raises more than ImportError
    Batch = Data = GCNConv = global_mean_pool = None
