"""Receiving and sending a cell's scheduled uplink, in which each slot has its own grants.

    Samples -> CellSynchroniser -> GrantedSlots -> GrantEqualiser -> DecodedSymbols -> packets

`search` finds the slots by `probes`, and `rivals` says which of the log's they are. `finder` then
follows them. `reading` takes one through the turbo loop, and `harq` joins it to earlier ones.
"""
