module {
  aie.device(npu2_1col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_1 = aie.tile(0, 1)
    %tile_0_2 = aie.tile(0, 2)
    func.func private @command_512_192(memref<512xi8>, memref<48xi32>) attributes {link_with = "command_ee3f2514b2ea.o"}
    func.func private @matmul_begin(memref<48xi32>, memref<256xi8>, memref<832xi8>, i32) attributes {link_with = "matmul_ends_933dda8dad39.o"}
    func.func private @weight_only_gemv_int4_g128_f16_zeros(memref<512xi8>, memref<8576xi8>, memref<256xi8>, memref<832xi8>) attributes {link_with = "weight_only_gemv_d13bd6a72051.o"}
    func.func private @matmul_finish(memref<256xi8>, memref<832xi8>, memref<64xi8>) attributes {link_with = "matmul_ends_933dda8dad39.o"}
    aie.objectfifo @x_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<512xi8>>
    aie.objectfifo @y_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @w_0(%tile_0_0, {%tile_0_1}, [12 : i32, 12 : i32]) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<17152xi8>>
    aie.objectfifo @w_0_cores(%tile_0_1, {%tile_0_2}, [12 : i32, 2 : i32]) : !aie.objectfifo<memref<8576xi8>>
    aie.objectfifo.link [@w_0] -> [@w_0_cores]([] [])
    %buffer_command_0_2 = aie.buffer(%tile_0_2) {sym_name = "command_0_2"} : memref<48xi32>
    %buffer_state_0_2 = aie.buffer(%tile_0_2) {sym_name = "state_0_2"} : memref<832xi8>
    %buffer_sums_0_2 = aie.buffer(%tile_0_2) {sym_name = "sums_0_2"} : memref<256xi8>
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c24 = arith.constant 24 : index
      %c0_i32 = arith.constant 0 : i32
      %c8 = arith.constant 8 : index
      %c12 = arith.constant 12 : index
      %c32 = arith.constant 32 : index
      %c40 = arith.constant 40 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<512xi8>
        func.call @command_512_192(%1, %buffer_command_0_2) : (memref<512xi8>, memref<48xi32>) -> ()
        aie.objectfifo.release @x_0(Consume, 1)
        %2 = memref.load %buffer_command_0_2[%c24] : memref<48xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          func.call @matmul_begin(%buffer_command_0_2, %buffer_sums_0_2, %buffer_state_0_2, %c0_i32) : (memref<48xi32>, memref<256xi8>, memref<832xi8>, i32) -> ()
          %5 = memref.load %buffer_command_0_2[%c8] : memref<48xi32>
          %6 = arith.index_cast %5 : i32 to index
          scf.for %7 = %c0 to %6 step %c1 {
            %8 = aie.objectfifo.acquire @w_0_cores(Consume, 1) : memref<8576xi8>
            %9 = memref.load %buffer_command_0_2[%c1] : memref<48xi32>
            %10 = arith.index_cast %9 : i32 to index
            scf.for %11 = %c0 to %10 step %c1 {
              %12 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<512xi8>
              func.call @weight_only_gemv_int4_g128_f16_zeros(%12, %8, %buffer_sums_0_2, %buffer_state_0_2) : (memref<512xi8>, memref<8576xi8>, memref<256xi8>, memref<832xi8>) -> ()
              aie.objectfifo.release @x_0(Consume, 1)
            }
            aie.objectfifo.release @w_0_cores(Consume, 1)
          }
          %13 = memref.load %buffer_command_0_2[%c12] : memref<48xi32>
          %14 = arith.index_cast %13 : i32 to index
          scf.for %15 = %c0 to %14 step %c1 {
            %16 = aie.objectfifo.acquire @y_0(Produce, 1) : memref<64xi8>
            func.call @matmul_finish(%buffer_sums_0_2, %buffer_state_0_2, %16) : (memref<256xi8>, memref<832xi8>, memref<64xi8>) -> ()
            aie.objectfifo.release @y_0(Produce, 1)
          }
        }
        %17 = memref.load %buffer_command_0_2[%c32] : memref<48xi32>
        %18 = arith.index_cast %17 : i32 to index
        scf.for %19 = %c0 to %18 step %c1 {
          %20 = aie.objectfifo.acquire @x_0(Consume, 1) : memref<512xi8>
          aie.objectfifo.release @x_0(Consume, 1)
        }
        %21 = memref.load %buffer_command_0_2[%c40] : memref<48xi32>
        %22 = arith.index_cast %21 : i32 to index
        scf.for %23 = %c0 to %22 step %c1 {
          %24 = aie.objectfifo.acquire @w_0_cores(Consume, 1) : memref<8576xi8>
          aie.objectfifo.release @w_0_cores(Consume, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 3072 : i32}
    aie.runtime_sequence(%arg0: memref<1536xi8>, %arg1: memref<128xi8>, %arg2: memref<8576xi8>) {
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 512][1, 1, 1, 512][0, 0, 0, 1]) {id = 0 : i64, metadata = @x_0} : memref<1536xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 8576][0, 0, 0, 1]) {id = 4 : i64, metadata = @w_0} : memref<8576xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 8576][0, 0, 0, 1]) {id = 5 : i64, metadata = @w_0} : memref<8576xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 64][0, 0, 0, 1]) {id = 8 : i64, metadata = @y_0, issue_token = true} : memref<128xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 512][0, 0, 0, 1]) {id = 1 : i64, metadata = @x_0} : memref<1536xi8>
      aiex.npu.dma_wait {symbol = @y_0}
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 1024][1, 1, 1, 512][0, 0, 0, 1]) {id = 2 : i64, metadata = @x_0} : memref<1536xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 8576][0, 0, 0, 1]) {id = 6 : i64, metadata = @w_0} : memref<8576xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 8576][0, 0, 0, 1]) {id = 7 : i64, metadata = @w_0} : memref<8576xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 64][1, 1, 1, 64][0, 0, 0, 1]) {id = 9 : i64, metadata = @y_0, issue_token = true} : memref<128xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 512][0, 0, 0, 1]) {id = 3 : i64, metadata = @x_0} : memref<1536xi8>
      aiex.npu.dma_wait {symbol = @y_0}
    }
  }
}
