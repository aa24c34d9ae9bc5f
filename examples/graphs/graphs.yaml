# A graph classifier. Rows are graphs, however many nodes a shard's tensors hold.
data: {dataset: graphs.py:graphs, collate: graphs.py:collate}
model: graphs.py:Classifier
train: {epochs: 15, batch_size: 30}
optimizer: {name: adam, lr: 0.005}
