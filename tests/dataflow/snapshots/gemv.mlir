module {
  aie.device(npu2_1col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_1 = aie.tile(0, 1)
    %tile_0_2 = aie.tile(0, 2)
    %tile_0_3 = aie.tile(0, 3)
    func.func private @begin(memref<128xi8>, memref<256xi8>) attributes {link_with = "example_35702a99a9bf.o"}
    func.func private @step(memref<256xi8>, memref<2176xi8>, memref<128xi8>) attributes {link_with = "example_35702a99a9bf.o"}
    func.func private @trailer(memref<2176xi8>, memref<256xi8>) attributes {link_with = "example_35702a99a9bf.o"}
    func.func private @finish(memref<128xi8>, memref<256xi8>, memref<64xi8>, i32) attributes {link_with = "example_35702a99a9bf.o"}
    aie.objectfifo @x(%tile_0_0, {%tile_0_2, %tile_0_3}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<256xi8>>
    aie.objectfifo @w_0(%tile_0_0, {%tile_0_1}, 2 : i32) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<4352xi8>>
    aie.objectfifo @w_0_0(%tile_0_1, {%tile_0_2}, 2 : i32) : !aie.objectfifo<memref<2176xi8>>
    aie.objectfifo @w_0_1(%tile_0_1, {%tile_0_3}, 2 : i32) : !aie.objectfifo<memref<2176xi8>>
    aie.objectfifo @y_0(%tile_0_1, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<128xi8>>
    aie.objectfifo @y_0_0(%tile_0_2, {%tile_0_1}, 2 : i32) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @y_0_1(%tile_0_3, {%tile_0_1}, 2 : i32) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo.link [@w_0] -> [@w_0_0, @w_0_1]([] [0, 2176])
    aie.objectfifo.link [@y_0_0, @y_0_1] -> [@y_0]([0, 64] [])
    %buffer_rtp_0_2 = aie.buffer(%tile_0_2) {address = 4096 : i32, sym_name = "rtp_0_2"} : memref<16xi32>
    %buffer_sums_0_2 = aie.buffer(%tile_0_2) {sym_name = "sums_0_2"} : memref<128xi8>
    %buffer_side_0_2 = aie.buffer(%tile_0_2) {sym_name = "side_0_2"} : memref<256xi8>
    %buffer_rtp_0_3 = aie.buffer(%tile_0_3) {address = 4096 : i32, sym_name = "rtp_0_3"} : memref<16xi32>
    %buffer_sums_0_3 = aie.buffer(%tile_0_3) {sym_name = "sums_0_3"} : memref<128xi8>
    %buffer_side_0_3 = aie.buffer(%tile_0_3) {sym_name = "side_0_3"} : memref<256xi8>
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c0_i32 = arith.constant 0 : i32
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        func.call @begin(%buffer_sums_0_2, %buffer_side_0_2) : (memref<128xi8>, memref<256xi8>) -> ()
        %1 = aie.objectfifo.acquire @x(Consume, 1) : memref<256xi8>
        %2 = aie.objectfifo.acquire @w_0_0(Consume, 1) : memref<2176xi8>
        func.call @step(%1, %2, %buffer_sums_0_2) : (memref<256xi8>, memref<2176xi8>, memref<128xi8>) -> ()
        aie.objectfifo.release @x(Consume, 1)
        aie.objectfifo.release @w_0_0(Consume, 1)
        %3 = memref.load %buffer_rtp_0_2[%c0] : memref<16xi32>
        %4 = arith.index_cast %3 : i32 to index
        scf.for %5 = %c0 to %4 step %c1 {
          %6 = aie.objectfifo.acquire @x(Consume, 1) : memref<256xi8>
          %7 = aie.objectfifo.acquire @w_0_0(Consume, 1) : memref<2176xi8>
          func.call @step(%6, %7, %buffer_sums_0_2) : (memref<256xi8>, memref<2176xi8>, memref<128xi8>) -> ()
          aie.objectfifo.release @x(Consume, 1)
          aie.objectfifo.release @w_0_0(Consume, 1)
        }
        %8 = memref.load %buffer_rtp_0_2[%c1] : memref<16xi32>
        %9 = arith.index_cast %8 : i32 to index
        scf.for %10 = %c0 to %9 step %c1 {
          %11 = aie.objectfifo.acquire @w_0_0(Consume, 1) : memref<2176xi8>
          func.call @trailer(%11, %buffer_side_0_2) : (memref<2176xi8>, memref<256xi8>) -> ()
          aie.objectfifo.release @w_0_0(Consume, 1)
        }
        %12 = aie.objectfifo.acquire @y_0_0(Produce, 1) : memref<64xi8>
        func.call @finish(%buffer_sums_0_2, %buffer_side_0_2, %12, %c0_i32) : (memref<128xi8>, memref<256xi8>, memref<64xi8>, i32) -> ()
        aie.objectfifo.release @y_0_0(Produce, 1)
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 4096 : i32}
    aie.core(%tile_0_3) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c0_i32 = arith.constant 0 : i32
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        func.call @begin(%buffer_sums_0_3, %buffer_side_0_3) : (memref<128xi8>, memref<256xi8>) -> ()
        %1 = aie.objectfifo.acquire @x(Consume, 1) : memref<256xi8>
        %2 = aie.objectfifo.acquire @w_0_1(Consume, 1) : memref<2176xi8>
        func.call @step(%1, %2, %buffer_sums_0_3) : (memref<256xi8>, memref<2176xi8>, memref<128xi8>) -> ()
        aie.objectfifo.release @x(Consume, 1)
        aie.objectfifo.release @w_0_1(Consume, 1)
        %3 = memref.load %buffer_rtp_0_3[%c0] : memref<16xi32>
        %4 = arith.index_cast %3 : i32 to index
        scf.for %5 = %c0 to %4 step %c1 {
          %6 = aie.objectfifo.acquire @x(Consume, 1) : memref<256xi8>
          %7 = aie.objectfifo.acquire @w_0_1(Consume, 1) : memref<2176xi8>
          func.call @step(%6, %7, %buffer_sums_0_3) : (memref<256xi8>, memref<2176xi8>, memref<128xi8>) -> ()
          aie.objectfifo.release @x(Consume, 1)
          aie.objectfifo.release @w_0_1(Consume, 1)
        }
        %8 = memref.load %buffer_rtp_0_3[%c1] : memref<16xi32>
        %9 = arith.index_cast %8 : i32 to index
        scf.for %10 = %c0 to %9 step %c1 {
          %11 = aie.objectfifo.acquire @w_0_1(Consume, 1) : memref<2176xi8>
          func.call @trailer(%11, %buffer_side_0_3) : (memref<2176xi8>, memref<256xi8>) -> ()
          aie.objectfifo.release @w_0_1(Consume, 1)
        }
        %12 = aie.objectfifo.acquire @y_0_1(Produce, 1) : memref<64xi8>
        func.call @finish(%buffer_sums_0_3, %buffer_side_0_3, %12, %c0_i32) : (memref<128xi8>, memref<256xi8>, memref<64xi8>, i32) -> ()
        aie.objectfifo.release @y_0_1(Produce, 1)
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 4096 : i32}
    aie.runtime_sequence(%arg0: memref<1792xi8>, %arg1: memref<4526080xi8>, %arg2: memref<16640xi8>) {
      %c6_i32 = arith.constant 6 : i32
      %c1_i32 = arith.constant 1 : i32
      aiex.npu.rtp_write(@rtp_0_2, 0, %c6_i32) : i32
      aiex.npu.rtp_write(@rtp_0_2, 1, %c1_i32) : i32
      aiex.npu.rtp_write(@rtp_0_3, 0, %c6_i32) : i32
      aiex.npu.rtp_write(@rtp_0_3, 1, %c1_i32) : i32
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 8192][0, 0, 0, 1]) {id = 0 : i64, metadata = @y_0, issue_token = true} : memref<16640xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][64, 1, 1, 1792][0, 0, 0, 1]) {id = 1 : i64, metadata = @x} : memref<1792xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 2228224][0, 0, 0, 1]) {id = 2 : i64, metadata = @w_0} : memref<4526080xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 8192][1, 1, 1, 8192][0, 0, 0, 1]) {id = 3 : i64, metadata = @y_0, issue_token = true} : memref<16640xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][64, 1, 1, 1792][0, 0, 0, 1]) {id = 4 : i64, metadata = @x} : memref<1792xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 2228224][1, 1, 1, 2228224][0, 0, 0, 1]) {id = 5 : i64, metadata = @w_0} : memref<4526080xi8>
      aiex.npu.dma_wait {symbol = @y_0}
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 16384][1, 1, 1, 256][0, 0, 0, 1]) {id = 0 : i64, metadata = @y_0, issue_token = true} : memref<16640xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][2, 1, 1, 1792][0, 0, 0, 1]) {id = 1 : i64, metadata = @x} : memref<1792xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 4456448][1, 1, 1, 69632][0, 0, 0, 1]) {id = 2 : i64, metadata = @w_0} : memref<4526080xi8>
      aiex.npu.dma_wait {symbol = @y_0}
      aiex.npu.dma_wait {symbol = @y_0}
    }
  }
}
