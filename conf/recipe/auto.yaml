# @package _global_
# Every `auto` follows from data.path. With no data: slm388 on a named GPU, and else demo.
{}
