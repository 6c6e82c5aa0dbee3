"""PyTorch Geometric: node, edge and graph tasks, whose batches are Data, Batch and HeteroData objects."""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import erdos_renyi_graph

from benchmarks.sweep.configuration import Configuration

FEATURES = 16
HIDDEN = 32
CLASSES = 4
ATOMS = 6


class GraphClassifier(nn.Module):
    """A GIN whose nodes are summed into one vector a graph."""

    def __init__(self):
        super().__init__()
        self.gin = gnn.GIN(FEATURES, HIDDEN, num_layers=3, norm="batch_norm")
        self.head = gnn.MLP([HIDDEN, HIDDEN, CLASSES], norm=None, dropout=0.2)

    def forward(self, data):
        return self.head(gnn.global_add_pool(self.gin(data.x, data.edge_index), data.batch))


class TopKClassifier(nn.Module):
    """Keeps the best-scoring nodes after each convolution, so that the graph's shape depends on the values."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(gnn.GraphConv(width, HIDDEN) for width in (FEATURES, HIDDEN, HIDDEN))
        self.pools = nn.ModuleList(gnn.TopKPooling(HIDDEN, ratio=0.8) for _ in self.convs)
        self.head = gnn.MLP([2 * HIDDEN, HIDDEN, CLASSES], norm=None)

    def forward(self, data):
        x, edge_index, batch = data.x, data.edge_index, data.batch
        readouts = []
        for conv, pool in zip(self.convs, self.pools, strict=True):
            x, edge_index, _, batch, _, _ = pool(conv(x, edge_index).relu(), edge_index, batch=batch)
            readouts.append(torch.cat([gnn.global_max_pool(x, batch), gnn.global_mean_pool(x, batch)], dim=1))
        return self.head(sum(readouts))


class AuthorClassifier(nn.Module):
    """A heterogeneous graph transformer over authors and their papers."""

    def __init__(self):
        super().__init__()
        self.conv = gnn.HGTConv(FEATURES, HIDDEN, citation_graph().metadata(), heads=2)
        self.head = nn.Linear(HIDDEN, CLASSES)

    def forward(self, data):
        return self.head(self.conv(data.x_dict, data.edge_index_dict)["author"])


class ForceField(nn.Module):
    """SchNet's energy, and the forces that `forward` takes as its gradient."""

    def __init__(self):
        super().__init__()
        self.schnet = gnn.SchNet(
            HIDDEN, HIDDEN, num_interactions=2, num_gaussians=16, cutoff=5.0, interaction_graph=all_pairs
        )

    def forward(self, data):
        positions = data.pos.requires_grad_()
        energy = self.schnet(data.z, positions, data.batch).squeeze(-1)
        (gradient,) = torch.autograd.grad(energy, positions, torch.ones_like(energy), create_graph=True)
        return energy, -gradient


def all_pairs(positions, batch):
    """Join all atoms of a molecule. SchNet's default, a radius graph, needs a compiled extension."""
    edge_index = (batch[:, None] == batch).fill_diagonal_(False).nonzero().t()
    return edge_index, (positions[edge_index[0]] - positions[edge_index[1]]).norm(dim=-1)


def node_graph(nodes=60):
    return Data(
        x=torch.randn(nodes, FEATURES),
        edge_index=erdos_renyi_graph(nodes, 0.08),
        y=torch.randint(CLASSES, (nodes,)),
        train_mask=torch.rand(nodes) < 0.5,
    )


def graph_batch():
    def graph(nodes):
        return Data(torch.randn(nodes, FEATURES), erdos_renyi_graph(nodes, 0.2), y=torch.randint(CLASSES, (1,)))

    return Batch.from_data_list([graph(nodes) for nodes in torch.randint(12, 30, (8,)).tolist()])


def citation_graph():
    data = HeteroData()
    data["author"].x, data["paper"].x = torch.randn(20, FEATURES), torch.randn(30, FEATURES)
    data["author"].y = torch.randint(CLASSES, (20,))
    writes = torch.stack([torch.randint(20, (80,)), torch.randint(30, (80,))])
    data["author", "writes", "paper"].edge_index = writes
    data["paper", "written_by", "author"].edge_index = writes.flip(0)
    return data


def molecule_batch():
    def molecule():
        # Every atom hangs on a spring from the molecule's centre.
        positions = torch.randn(ATOMS, 3)
        offsets = positions - positions.mean(dim=0)
        energy = 0.1 * offsets.square().sum()
        return Data(z=torch.randint(1, 9, (ATOMS,)), pos=positions, energy=energy[None], force=-0.2 * offsets)

    return Batch.from_data_list([molecule() for _ in range(4)])


def node_loss(model, data):
    return F.cross_entropy(model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask])


def graph_loss(model, data):
    return F.cross_entropy(model(data), data.y)


def author_loss(model, data):
    return F.cross_entropy(model(data), data["author"].y)


def link_loss(model, data):
    return model.recon_loss(model.encode(data.x, data.edge_index), data.edge_index)


def force_loss(model, data):
    energy, force = model(data)
    return F.mse_loss(energy, data.energy) + 10 * F.mse_loss(force, data.force)


def gcn():
    return gnn.GCN(FEATURES, HIDDEN, num_layers=2, out_channels=CLASSES, dropout=0.5)


def gat():
    return gnn.GAT(FEATURES, HIDDEN, num_layers=2, out_channels=CLASSES, heads=4, v2=True, dropout=0.2)


def graph_autoencoder():
    return gnn.GAE(gnn.GCN(FEATURES, HIDDEN, num_layers=2, out_channels=16))


CONFIGURATIONS = [
    Configuration("pyg/gcn", gcn, node_graph, node_loss, learning_rate=0.01),
    Configuration("pyg/gat", gat, node_graph, node_loss, learning_rate=0.005),
    Configuration("pyg/gin", GraphClassifier, graph_batch, graph_loss),
    Configuration("pyg/topk-pooling", TopKClassifier, graph_batch, graph_loss),
    Configuration("pyg/hgt", AuthorClassifier, citation_graph, author_loss, learning_rate=0.005),
    Configuration("pyg/graph-autoencoder", graph_autoencoder, node_graph, link_loss, learning_rate=0.01),
    Configuration("pyg/schnet-forces", ForceField, molecule_batch, force_loss),
]
