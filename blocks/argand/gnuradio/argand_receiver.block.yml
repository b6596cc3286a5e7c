id: argand_receiver
label: Argand MIMO Receiver
category: '[Argand]'
flags: [python]

parameters:
-   id: waveform
    label: Waveform
    dtype: string
    default: burst-2x2
    hide: ${ 'all' if address else 'none' }
-   id: antennas
    label: Antennas
    dtype: int
    default: 2
-   id: streams
    label: Symbol Outputs
    dtype: int
    default: 2
-   id: live
    label: If Too Slow
    dtype: enum
    default: 'False'
    options: ['False', 'True']
    option_labels: [Wait, Drop]
    hide: ${ 'all' if address else 'none' }
-   id: receiver
    label: Receiver
    dtype: string
    default: neural
    hide: ${ 'all' if address else 'part' }
-   id: device
    label: Device
    dtype: enum
    default: auto
    options: [auto, cpu, cuda]
    hide: ${ 'all' if address else 'part' }
-   id: address
    label: Address
    dtype: string
    default: ''
    hide: ${ 'none' if address else 'part' }

inputs:
-   label: rx
    domain: stream
    dtype: complex
    multiplicity: ${ antennas }

outputs:
-   label: sym
    domain: stream
    dtype: complex
    multiplicity: ${ streams }
    hide: ${ streams == 0 }
-   id: packets
    domain: message
    optional: true
-   id: measurements
    domain: message
    optional: true

asserts:
- ${ 1 <= antennas <= 16 }
- ${ 0 <= streams <= min(antennas, 8) }

templates:
    imports: |-
        import sys
        sys.path.append("@FOLDER@")
        import argand_blocks
    make: argand_blocks.Receiver(${waveform}, ${antennas}, ${streams}, ${live}, ${receiver}, '${device}', ${address})

documentation: |-
    Finds and decodes the frames of a waveform: a preset's name, or a TOML file. Feed it at that waveform's sample rate.

    sym: soft symbols, with packet_len, sample, snr_db and cfo_hz tags on each frame. Symbol Outputs is the waveform's number of streams, or 0, which decodes faster.
    packets: a PDU for each packet that did not fail its CRC.
    measurements: a dict for each frame, failed ones included.

    If Too Slow: Wait holds the flowgraph up and loses nothing. Choose Drop behind a radio.

    Leave Address empty to have Argand started and stopped with the flowgraph. Or give that of an `argand gnuradio serve receiver`, such as tcp://127.0.0.1:5560, whose own options then apply.

file_format: 1
