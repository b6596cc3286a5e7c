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
-   id: links
    label: Channel Outputs
    dtype: int
    default: 0
    hide: ${ 'none' if links else 'part' }
-   id: llrs
    label: Soft Bits
    dtype: bool
    default: 'False'
    options: ['False', 'True']
    option_labels: ['No', 'Yes']
    hide: ${ 'none' if llrs else 'part' }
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
-   id: code
    label: Code
    dtype: file_open
    default: ''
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
-   label: h
    domain: stream
    dtype: complex
    multiplicity: ${ links }
    optional: true
    hide: ${ links == 0 }
-   label: llr
    domain: stream
    dtype: float
    optional: true
    hide: ${ not llrs }
-   id: packets
    domain: message
    optional: true
-   id: measurements
    domain: message
    optional: true

asserts:
- ${ 1 <= antennas <= 16 }
- ${ 0 <= streams <= min(antennas, 8) }
- ${ 0 <= links <= 8 * antennas }

templates:
    imports: |-
        import sys
        sys.path.append("@FOLDER@")
        import argand_blocks
    make: argand_blocks.Receiver(${waveform}, ${antennas}, ${streams}, ${live}, ${receiver}, '${device}', ${address}, ${links}, ${llrs}, ${code})

documentation: |-
    Finds and decodes the frames of a waveform: a preset's name, or a TOML file. Feed it at that waveform's sample rate.

    sym: soft symbols, with packet_len, sample, snr_db and cfo_hz tags on each frame. Symbol Outputs is the waveform's number of streams, or 0, which decodes faster.
    h: the channel estimate, bin after bin and symbol after symbol, with a shape tag on each frame. Channel Outputs is 0, or antennas times streams; output rx * streams + stream is that link. For wifi, gr-ofdm and grants it is 1, and the links take turns.
    llr: the detector's soft bits, positive for a zero.
    packets: a PDU for each packet that did not fail its CRC.
    measurements: a dict for each frame, failed ones included.

    Receiver: neural, a pair such as ls-lmmse, or a .safetensors file. Code is the Python file with your own networks, if the weights name any.

    If Too Slow: Wait holds the flowgraph up and loses nothing. Choose Drop behind a radio.

    Leave Address empty to have Argand started and stopped with the flowgraph. Or give that of an `argand gnuradio serve receiver`, such as tcp://127.0.0.1:5560, whose own options then apply.

file_format: 1
