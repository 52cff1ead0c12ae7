"""Ratings as batches of features: the user, the item, and the items that the user rated before."""

import numpy as np

from jaxsplice import embedding

HISTORY = 10  # The most items in a history.


class Batches:
    """Histories hold only the `known` rows, so a held-out rating is never an input."""

    def __init__(self, data, known):
        self.known, self.values = known, data.values
        self.users, self.items = embedding.keys(data.users), embedding.keys(data.items)
        # Sorted by user and then by row, each history is a run of the known rows.
        count = len(data.values)
        user_start = np.unique(data.users, return_inverse=True)[1] * count
        places = np.sort(user_start[known] + known)
        self.by_user = places % count
        self.end = np.searchsorted(places, user_start + np.arange(count))
        self.begin = np.maximum(np.searchsorted(places, user_start), self.end - HISTORY)

    def of(self, rows):
        """The features and the ratings of these rows."""
        lengths = self.end[rows] - self.begin[rows]
        offsets = np.append(0, lengths.cumsum()).astype(np.int32)
        # Ids past the last offset are padding, which gives all full batches one shape.
        places = np.zeros(HISTORY * len(rows), int)
        starts = np.repeat(self.begin[rows] - offsets[:-1], lengths)
        places[: offsets[-1]] = starts + np.arange(offsets[-1])
        history = embedding.Bags(self.items[self.by_user[places]], offsets)
        features = {"user": self.users[rows], "item": self.items[rows], "history": history}
        return features, self.values[rows]

    def epoch(self, number, size):
        """The known rows, in an order that depends only on `number`."""
        order = np.random.default_rng(number).permutation(self.known)
        return (self.of(order[begin : begin + size]) for begin in range(0, len(order), size))
