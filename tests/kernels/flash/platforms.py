from flashgpt.kernels.flash.platform import Platform

PLATFORMS = {
    platform.arch: platform
    for platform in (
        Platform("sm_80", 166_912, 108),
        Platform("sm_86", 101_376, 82),
        Platform("sm_89", 101_376, 128),
        Platform("sm_90", 232_448, 132),
        Platform("sm_100", 232_448, 148),
        Platform("sm_120", 101_376, 170),
        Platform("gfx942", 65_536, 304),
        Platform("gfx1100", 65_536, 48),
    )
}
